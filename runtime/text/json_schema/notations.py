"""Describes how each format's tool arguments differ from JSON."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from .rules import literal, spelled

GEMMA_QUOTE = '<|"|>'
BARE_KEY = "[A-Za-z0-9_.$-]+"
_ANY = "/(?s:.*)/"


class Notation(NamedTuple):
    comma: str = ", "
    colon: str = ": "
    braces: str = "{}"
    has_bare_keys: bool = False
    is_sorted: bool = False  # Whether keys are sorted, as its models are trained to write them.
    quote: str = ""  # If set, it encloses a string, which then has no escapes.
    words: Mapping[str, str] = {}  # Further spellings of true, false and null.

    def key(self, name: str) -> str:
        return name if self.has_bare_keys and re.fullmatch(BARE_KEY, name) else spelled(name)

    def spellings(self, value: object) -> list[str]:
        if isinstance(value, str) and self.quote and self.quote not in value:
            return [self.quote + value + self.quote]
        return [text := spelled(value), self.words.get(text, text)]


JSON = Notation()
_PYTHON = Notation(words={"true": "True", "false": "False", "null": "None"})
GEMMA = Notation(",", ":", has_bare_keys=True, is_sorted=True, quote=GEMMA_QUOTE)
# By name: the notation of the arguments themselves, and that of the values inside them.
NOTATIONS = {
    "json": (JSON, JSON),
    "tags": (JSON, JSON),
    "gemma": (GEMMA, GEMMA),
    "python": (_PYTHON._replace(colon="=", braces="", has_bare_keys=True), _PYTHON),
}


def text_without(marker: str, pattern: str = _ANY) -> str:
    """Returns a terminal's expression for the pattern's texts that do not hold the marker."""
    return f"({pattern} & ~({_ANY} {literal(marker)} {_ANY}))"
