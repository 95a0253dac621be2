"""Reads the values in calls that are not JSON: Gemma 4's, and those in Python's syntax.

One reader serves both, and takes JSON too, since models mix their own notation with it.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from specc.runtime.limits import MAX_CALL_DEPTH
from specc.runtime.text.json_schema.notations import GEMMA_QUOTE
from specc.runtime.text.parsing.cursor import Cursor, Wait
from specc.runtime.text.parsing.pieces import Members
from specc.runtime.values import Json

WORDS = {"True": True, "False": False, "None": None}  # JSON spells these otherwise.
_QUOTES = (GEMMA_QUOTE, '"', "'")
_BARE_KEY = re.compile(r"""[^:=,(){}\[\]<"'\n]*""")
_BARE_VALUE = re.compile(r"[\w.+-]*")
_IN_QUOTES = re.compile(r"""[^"'\\]*""")
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U000[0-9a-fA-F]{5}|\\.""")


class NoCallError(ValueError):
    """The text is not a tool call. The cursor stays where that became clear."""


def read_members(
    cursor: Cursor, closer: str, depth: int = 0, shown: Members | None = None
) -> Wait[Json]:
    """Reads keys and values up to a closing bracket. The opening one has been passed."""
    members: Json = {}
    while (yield from has_more(cursor, closer, is_first=not members)):
        if quote := (yield from cursor.take(*_QUOTES)):
            key = yield from _rest_of_string(cursor, quote)
            yield from cursor.skip()
        elif not (key := (yield from cursor.run(_BARE_KEY)).strip()):
            raise NoCallError
        if not (yield from cursor.take(":", "=")):
            raise NoCallError
        yield from cursor.skip()
        if shown and (quote := (yield from cursor.peek(*_QUOTES))):
            shown.grow(key, _string_pieces(cursor, cursor.at + len(quote), quote))
        members[key] = yield from _value(cursor, depth + 1)
        if shown:
            shown.add(key, members[key])
    return members


def has_more(cursor: Cursor, closer: str, is_first: bool) -> Wait[bool]:
    yield from cursor.skip()
    has_comma = is_first or (yield from cursor.take(","))
    yield from cursor.skip()
    if (yield from cursor.take(closer)):
        return False
    if not has_comma:
        raise NoCallError
    return True


def _value(cursor: Cursor, depth: int) -> Wait[Any]:
    yield from cursor.skip()
    mark = yield from cursor.take(*_QUOTES, "{", "[", "(")
    if depth > MAX_CALL_DEPTH:
        raise NoCallError
    if mark in _QUOTES:
        return (yield from _rest_of_string(cursor, mark))
    if mark == "{":
        return (yield from read_members(cursor, "}", depth))
    if mark:
        items: list[Any] = []
        while (yield from has_more(cursor, "]" if mark == "[" else ")", is_first=not items)):
            items.append((yield from _value(cursor, depth + 1)))
        return items
    word = yield from cursor.run(_BARE_VALUE)
    return WORDS[word] if word in WORDS else loads(word)


def _rest_of_string(cursor: Cursor, quote: str) -> Wait[str]:
    start = cursor.at
    if quote == GEMMA_QUOTE:  # It has no escapes.
        if not (yield from cursor.seek(quote)):
            raise NoCallError
        cursor.at += len(quote)
        return cursor.text[start : cursor.at - len(quote)]
    while True:
        yield from cursor.skip(_IN_QUOTES)
        end = cursor.at
        if not (mark := (yield from cursor.take("\\\\", f"\\{quote}", *"\\\"'"))):
            raise NoCallError
        # LFM2's template escapes no apostrophe, so one closes a string only where that could end.
        if mark == quote:
            yield from cursor.skip()
            if (yield from cursor.peek(*",:=)]}")):
                return _ESCAPE.sub(_unescaped, cursor.text[start:end])


def _string_pieces(cursor: Cursor, start: int, quote: str) -> Iterator[str]:
    """Yields what is new of the string that is being read."""
    while True:
        text = cursor.text[start : cursor.at]
        if quote != GEMMA_QUOTE:  # The last word may hold half of an escape, or the closing quote.
            text = text.rstrip().rpartition(" ")[0]
        start += len(text)
        yield text if quote == GEMMA_QUOTE else _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    """Decodes an escape. As in Python, an unknown one stays as it is."""
    if escape[0][1] in "xU" and len(escape[0]) > 2:
        return chr(int(escape[0][2:], 16))
    with suppress(ValueError):
        return str(json.loads(f'"{escape[0]}"'))
    return "'" if escape[0] == "\\'" else escape[0]


def loads(text: str) -> Any:
    try:
        return portable(json.loads(text, strict=False))  # Models leave line breaks in strings.
    except (ValueError, RecursionError) as error:
        raise NoCallError from error


def portable(value: Any) -> Any:
    """Refuses a NaN, or half of a surrogate pair, since no client could read them."""
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise NoCallError from error
    return value
