"""Reads the tool calls that follow an opener. Their first characters show their form."""

import json
import re
import secrets
import string
from collections.abc import Mapping
from typing import Any

from specc.runtime.results import ToolCall
from specc.runtime.text import formats
from specc.runtime.text.grammar import schemas
from specc.runtime.text.cursor import Cursor, Wait
from specc.runtime.values import TOOL_NAME, Function

_NAME = re.compile(r"[\w.:/-]*")
_KEY = re.compile(r"[^<>\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_ID_LENGTH = 9  # the only one that Mistral's templates take


class NoCallError(ValueError):
    """The cursor stays where that became clear."""


def read_calls(cursor: Cursor, functions: Mapping[str, Function]) -> Wait[list[ToolCall]]:
    yield from cursor.skip()
    if (yield from cursor.take(formats.FUNCTION)):
        return [(yield from _tagged(cursor, functions))]
    if not (yield from cursor.peek("{", "[")):
        return [(yield from _named(cursor))]
    found = yield from _json(cursor)
    return [*map(_from_object, found if isinstance(found, list) and found else [found])]


def _from_object(fields: Any) -> ToolCall:
    match fields:
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return _call(name, _loads(arguments) if isinstance(arguments, str) else arguments)
        case {"name": name, **others} if not others:
            return _call(name, {})
    raise NoCallError


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name) and isinstance(arguments, dict)):
        raise NoCallError
    letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
    return ToolCall(id="".join(letters), name=name, arguments=arguments)


def _named(cursor: Cursor) -> Wait[ToolCall]:
    name = yield from _run(cursor, _NAME)
    if (yield from cursor.take(formats.CALL_ID)):
        yield from cursor.skip(_NAME)
    yield from cursor.take(formats.ARGUMENTS)
    yield from cursor.skip()
    return _call(name, (yield from _json(cursor)))


def _json(cursor: Cursor) -> Wait[Any]:
    """An object or a list. Only its end is found here."""
    start, depth = cursor.at, 0
    while mark := (yield from cursor.take(*'{[]}"')):
        if mark == '"':
            yield from _rest_of_string(cursor)
        else:
            depth += 1 if mark in "{[" else -1
        if depth <= 0:
            return _loads(cursor.text[start : cursor.at])
        yield from cursor.skip(_BETWEEN_STRINGS)
    raise NoCallError


def _rest_of_string(cursor: Cursor) -> Wait[None]:
    yield from cursor.skip(_IN_STRING)
    while (yield from cursor.take("\\\\", '\\"', "\\", '"')) not in ('"', ""):
        yield from cursor.skip(_IN_STRING)


def _loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)  # models leave line breaks in their strings
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # or no client can read it
    except (ValueError, RecursionError) as error:
        raise NoCallError from error
    return value


def _tagged(cursor: Cursor, functions: Mapping[str, Function]) -> Wait[ToolCall]:
    name, arguments = (yield from _rest_of_tag(cursor)), {}
    root = functions[name].parameters if name in functions else {}
    known = schemas.properties(root)
    yield from cursor.skip()
    while (yield from cursor.take(formats.PARAMETER)):
        key = yield from _rest_of_tag(cursor)
        others = [other for other in known if other != key and other not in arguments]
        text = yield from _tagged_value(cursor, others)
        arguments[key] = _typed(text, [*schemas.alternatives(known.get(key), root)])
        yield from cursor.skip()
    if not (yield from cursor.take(formats.END_FUNCTION)):
        raise NoCallError
    return _call(name, arguments)


def _tagged_value(cursor: Cursor, other_keys: list[str]) -> Wait[str]:
    """A value on lines of its own may hold tags. If its closer is missing, the next tag ends it."""
    start, ends = cursor.at, [formats.END_PARAMETER]
    if (yield from cursor.peek("\n")):
        tags = [*ends, formats.END_FUNCTION, *(f"{formats.PARAMETER}{key}>" for key in other_keys)]
        ends = [*(f"\n{tag}" for tag in tags), f"{formats.END_PARAMETER}\n<"]
    if not (yield from cursor.seek(*ends)):
        raise NoCallError
    text = cursor.text[start : cursor.at].removeprefix("\n")
    yield from cursor.skip()
    yield from cursor.take(formats.END_PARAMETER)
    return text


def _typed(text: str, alternatives: list[Mapping[str, Any]]) -> Any:
    if any(map(schemas.is_string, alternatives)):
        nullable = any(schema.get("type") == "null" for schema in alternatives)
        return None if nullable and text == "null" else text
    try:
        return _loads(text)
    except NoCallError:
        return _PYTHON_WORDS.get(text, text)


def _rest_of_tag(cursor: Cursor) -> Wait[str]:
    name = yield from _run(cursor, _KEY)
    if not (yield from cursor.take(">")):
        raise NoCallError
    return name


def _run(cursor: Cursor, characters: re.Pattern[str]) -> Wait[str]:
    start = cursor.at
    yield from cursor.skip(characters)
    return cursor.text[start : cursor.at]
