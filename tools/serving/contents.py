"""Builds a message's content from texts and images.

The runtime opens a part that names a path. So no part that a client has sent is passed on as it
came: each is made anew here, from its data alone.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.values import Json

ONLY_DATA = "specc opens no URL, path or file id"


def image_of_url(url: str) -> Json:
    if not url.startswith("data:"):
        raise SpeccError(f"{ONLY_DATA}; send the image itself, as data:image/png;base64,...")
    return {"type": "image_url", "image_url": {"url": url}}


def image_of_bytes(content: bytes) -> Json:
    return {"type": "image", "image": content}


def content_of(pieces: Iterable[str | Json]) -> str | list[Json]:
    """Joins adjacent texts with line breaks. Without an image, the content is one string."""
    parts: list[Json] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike: list[Any] = [*run]
        parts += [{"type": "text", "text": "\n".join(alike)}] if is_text else alike
    if any(part["type"] != "text" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def with_images(prompt: Any, images: Sequence[Json]) -> list[Json]:
    """Puts the images before the text of the last user message. A string is one such message."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*prompt]
    last = max((n for n, message in enumerate(chat) if message["role"] == "user"), default=None)
    if last is None:
        raise SpeccError("an image needs a user message to go with")
    if images:
        own = chat[last].get("content") or []
        parts = own if isinstance(own, list) else [{"type": "text", "text": own}]
        chat[last] = chat[last] | {"content": [*images, *parts]}
    return chat


def count_images(chat: Iterable[Json]) -> int:
    lists = (message["content"] for message in chat if isinstance(message.get("content"), list))
    return sum(part["type"] != "text" for parts in lists for part in parts)
