"""Seeded pictures, in the forms that users give them."""

import struct
import zlib
from base64 import b64encode
from io import BytesIO

import numpy as np
from PIL import Image


def picture(width, height, seed=0):
    """It has both large shapes and noise, so that any slip in resizing shows."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 192, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(
        np.asarray(shapes) + random.integers(0, 64, (height, width, 3), np.uint8)
    )


def saved(image, kind="PNG", **settings):
    image.save(file := BytesIO(), kind, **settings)
    return file.getvalue()


def png(width, height, seed=0):
    return saved(picture(width, height, seed))


def claiming(width, height):
    """Returns a small PNG whose header states this size."""
    small = png(1, 1)
    header = small[12:16] + struct.pack(">II", width, height) + small[24:29]
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


def data_url(content):
    return f"data:image/png;base64,{b64encode(content).decode()}"


def asking(*parts, role="user"):
    """Returns a message. Each string is a text, and anything else an image."""
    content = [
        {"type": "text", "text": own} if isinstance(own, str) else {"type": "image", "image": own}
        for own in parts
    ]
    return {"role": role, "content": content}
