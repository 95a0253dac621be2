"""A message's content may be a list of texts and pictures. Inside the runtime it is one string.

In that string a secret mark with its digest stands for each picture. So whatever rewrites or
compares chats needs to know nothing about pictures.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from specc.models.vision_spec import VisionSpec
from specc.runtime.errors import PromptTooLongError, SpeccError
from specc.runtime.images.pictures import Picture, decoding, read_part
from specc.runtime.images.tiling import Layout, Placed, layout_of, placeholder
from specc.runtime.limits import MAX_IMAGES
from specc.runtime.values import Json

_MARK = f"7{secrets.randbelow(10**20):020}"
_MARKED = re.compile(f"{_MARK}([0-9a-f]{{64}})")
_IMAGE_PARTS = ("image", "image_url")


def flattened(messages: Sequence[Any], sees: bool) -> tuple[list[Any], dict[str, Picture]]:
    """Returns the messages with strings for their lists of parts, and the pictures by mark."""
    pictures: dict[str, Picture] = {}
    images = 0

    def text_of(part: Any) -> str:
        nonlocal images
        match part:
            case {"type": "text", "text": str(text)}:
                return text
            case {"type": str(kind)} if kind in _IMAGE_PARTS:
                if not sees:
                    raise SpeccError(
                        "this model cannot see images; send only text, or use a model that sees"
                    )
                if (images := images + 1) > MAX_IMAGES:
                    raise SpeccError(f"a chat has at most {MAX_IMAGES} images")
                picture = read_part(part)
                pictures[picture.digest.hex()] = picture
                return _MARK + picture.digest.hex()
        raise SpeccError("a part of a message's content has the type text, image or image_url")

    def flat(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(
            parts := message.get("content"), list | tuple
        ):
            return {**message, "content": "".join(map(text_of, parts))}
        return message

    return [*map(flat, messages)], pictures


def without_pictures(text: str) -> str:
    return _MARKED.sub("", text)


def with_parts(
    messages: Sequence[Json], pictures: Mapping[str, Picture]
) -> tuple[list[Json], list[Picture]]:
    """Returns the messages as templates take those with images, and the pictures in order."""
    listed, shown = [], []
    for message in messages:
        pieces = _MARKED.split(message.get("content") or "")
        shown += [pictures[digest] for digest in pieces[1::2]]
        parts = [
            {"type": "image"} if place % 2 else {"type": "text", "text": piece}
            for place, piece in enumerate(pieces)
            if piece
        ]
        listed.append({**message, "content": parts} if len(pieces) > 1 else message)
    return listed, shown


def layouts_of(spec: VisionSpec, pictures: Sequence[Picture], context_length: int) -> list[Layout]:
    """Decodes each picture, so that a damaged one is refused before its request is queued."""
    layouts: list[Layout] = []
    for picture in pictures:
        with decoding:
            layouts.append(layout_of(spec, *picture.decoded().size))
        if (tokens := sum(own.tokens for own in layouts)) > context_length:
            raise PromptTooLongError(
                f"the prompt's images take {tokens:,} tokens or more, and the context holds "
                f"{context_length:,} tokens; send fewer"
            )
    return layouts


def with_placeholders(spec: VisionSpec, text: str, layouts: Sequence[Layout]) -> str:
    first, *others = text.split(spec.marker)
    if len(others) != len(layouts):
        raise SpeccError(
            f"the chat template shows {len(others)} of the chat's {len(layouts)} images; "
            "put each image in a user's message"
        )
    shown = zip(layouts, others, strict=True)
    return first + "".join(placeholder(spec, layout) + after for layout, after in shown)


def placed(
    spec: VisionSpec, tokens: Sequence[int], pictures: Sequence[Picture], layouts: Sequence[Layout]
) -> list[Placed]:
    places = [place for place, token in enumerate(tokens) if token == spec.token_id]
    *firsts, total = accumulate((own.tokens for own in layouts), initial=0)
    if len(places) != total:
        raise SpeccError(f"the chat's text holds {spec.token}, which only an image may bring")
    return [
        Placed(picture, own, places[first : first + own.tokens : own.tile_tokens])
        for picture, own, first in zip(pictures, layouts, firsts, strict=True)
    ]
