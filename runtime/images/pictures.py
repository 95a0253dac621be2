"""Reads a picture as a user gives it, and refuses a bad or huge one from its header."""

import binascii
import hashlib
import os
from base64 import b64decode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from specc.runtime import extras
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS
from specc.runtime.system import ForkSafeLock

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Some of Pillow's other readers start programs.

decoding = ForkSafeLock()  # A large picture takes hundreds of megabytes, so they take turns.


class Picture(NamedTuple):
    content: "bytes | Image"  # This is a file, or pixels that are upright and in RGB.
    digest: bytes

    def decoded(self) -> "Image":
        if not isinstance(self.content, bytes):
            return self.content
        with _reading():
            return _as_seen(_opened(self.content))


def read_part(part: Mapping[str, Any]) -> Picture:
    """Reads an `image` or `image_url` part of a message. It decodes no file's pixels."""
    with extras.importing("vision", "reading an image"):
        from PIL.Image import Image

    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            content = _from_data_url(url)
        case {"type": "image", "image": bytes() | bytearray() as given}:
            content = bytes(given)
        case {"type": "image", "image": str() | os.PathLike() as path}:
            content = read_file(path)
        case {"type": "image", "image": Image() as given}:
            with _reading():
                pixels = _as_seen(_within_limits(given))
            return Picture(pixels, _digest(b"pixels %d %d " % pixels.size + pixels.tobytes()))
        case _:
            raise SpeccError(
                "an image part has `image_url` with a data: URL, or `image` with a path, "
                "bytes or a PIL image"
            )
    with _reading():
        _opened(content)
    return Picture(content, _digest(content))


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Returns an image file's bytes, once its header has passed."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise SpeccError(f"cannot read the image {os.fspath(path):.200}: {cause}") from error
    with _reading(f"the image {os.fspath(path):.200}"):
        _opened(content)
    return content


def _from_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise SpeccError(
            "specc fetches no image; send its bytes in a URL such as data:image/png;base64,..."
        )
    try:
        return b64decode(data)
    except (binascii.Error, ValueError) as error:
        raise SpeccError(f"the image's data: URL is not valid base64 ({error})") from error


def _opened(content: bytes) -> "Image":
    with extras.importing("vision", "reading an image"):
        from PIL import Image, UnidentifiedImageError
    if len(content) > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        return _within_limits(Image.open(BytesIO(content), formats=_FORMATS))
    except UnidentifiedImageError:
        raise ValueError("it is not a PNG, JPEG, WebP or GIF file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels") from None


def _within_limits(image: "Image") -> "Image":
    if not (pixels := image.width * image.height):
        raise ValueError("it has no pixels")
    if pixels > MAX_IMAGE_PIXELS:
        raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
    return image


def _as_seen(image: "Image") -> "Image":
    """Returns a copy that looks as a viewer shows it: upright, and on white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's conversion would cut it off at 255.
        image = image.convert("I").point(lambda level: level / 257)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _reading(name: str = "the image") -> Iterator[None]:
    try:
        yield
    except SpeccError:
        raise
    except Exception as error:  # Each of Pillow's readers has its own errors.
        raise SpeccError(f"cannot read {name}: {error!s:.200}") from error


def _digest(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=32).digest()
