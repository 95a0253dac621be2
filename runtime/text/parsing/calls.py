"""Reads the tool calls that follow an opener. Their first characters show their form."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specc.runtime.results import ToolCall
from specc.runtime.text.json_schema.readings import END_PARAMETER, PARAMETER, Reading, properties
from specc.runtime.text.parsing import formats
from specc.runtime.text.parsing.cursor import Cursor, Wait
from specc.runtime.text.parsing.literals import (
    WORDS,
    NoCallError,
    has_more,
    loads,
    portable,
    read_members,
)
from specc.runtime.text.parsing.pieces import CallPieces, Members, WrittenJson
from specc.runtime.values import TOOL_NAME, Function

_NAME = re.compile(r"[\w.:/-]*")
_KEY = re.compile(r"[^<>\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+-]*")
_UP_TO_ARGUMENTS = re.compile(
    r'\[?\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


def read_calls(
    cursor: Cursor,
    functions: Mapping[str, Function],
    notation: formats.Notation,
    pieces: CallPieces,
) -> Wait[list[ToolCall]]:
    yield from cursor.skip()
    if notation == "gemma" and (yield from cursor.take(formats.GEMMA_CALL)):
        return [(yield from _with_members(cursor, "{}", pieces))]
    if notation == "python" and not (yield from cursor.peek("{", "[{")):
        return (yield from _in_python(cursor, pieces))
    if (yield from cursor.take(formats.FUNCTION)):
        return [(yield from _tagged(cursor, functions, pieces))]
    if not (yield from cursor.peek("{", "[")):
        return [(yield from _named(cursor, pieces))]
    found = yield from _json(cursor, pieces)
    return [*map(_from_object, found if isinstance(found, list) and found else [found])]


def _from_object(fields: Any) -> ToolCall:
    match fields:
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return _call(name, loads(arguments) if isinstance(arguments, str) else arguments)
        case {"name": name, **others} if not others:
            return _call(name, {})
    raise NoCallError


def _call(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name) and isinstance(arguments, dict)):
        raise NoCallError
    return ToolCall(id=formats.new_call_id(), name=name, arguments=arguments)


def _named(cursor: Cursor, pieces: CallPieces) -> Wait[ToolCall]:
    name = yield from cursor.run(_NAME)
    if (yield from cursor.take(formats.CALL_ID)):
        yield from cursor.skip(_NAME)
    yield from cursor.take(formats.ARGUMENTS)
    return (yield from read_arguments(cursor, pieces, name))


def read_arguments(cursor: Cursor, pieces: CallPieces, name: str) -> Wait[ToolCall]:
    """Reads the JSON of a call whose name has been passed."""
    yield from cursor.skip()
    return _call(name, (yield from _json(cursor, pieces, name)))


def _with_members(cursor: Cursor, brackets: str, pieces: CallPieces) -> Wait[ToolCall]:
    name = yield from cursor.run(_NAME)
    if not (yield from cursor.take(brackets[0])):
        raise NoCallError
    pieces.begin(name, shown := Members())
    return _call(name, portable((yield from read_members(cursor, brackets[1], shown=shown))))


def _in_python(cursor: Cursor, pieces: CallPieces) -> Wait[list[ToolCall]]:
    """Reads a list of calls in Python's syntax, or one call by itself."""
    if not (yield from cursor.take("[")):
        return [(yield from _with_members(cursor, "()", pieces))]
    calls: list[ToolCall] = []
    while (yield from has_more(cursor, "]", is_first=not calls)):
        calls.append((yield from _with_members(cursor, "()", pieces)))
    if not calls:
        raise NoCallError
    return calls


def _json(cursor: Cursor, pieces: CallPieces, name: str | None = None) -> Wait[Any]:
    """Reads a JSON object or list. It finds the end, and leaves the parsing to `loads`.

    With a `name`, that is the arguments. Without one, it is whole calls.
    """
    start, depth = cursor.at, 0
    shown, shown_depth = None, 0
    while mark := (yield from cursor.take(*'{[]}"')):
        if mark == '"':
            yield from _rest_of_string(cursor)
        else:
            depth += 1 if mark in "{[" else -1
        if mark == "{" and not shown:
            head = _UP_TO_ARGUMENTS.fullmatch(cursor.text, start, cursor.at)
            if called := name or (head and head[1]):
                shown, shown_depth = WrittenJson(cursor), depth
                pieces.begin(called, shown)
        elif shown and depth < shown_depth:
            shown.close()
        if depth <= 0:
            return loads(cursor.text[start : cursor.at])
        yield from cursor.skip(_BETWEEN_STRINGS)
    raise NoCallError


def _rest_of_string(cursor: Cursor) -> Wait[None]:
    yield from cursor.skip(_IN_STRING)
    while (yield from cursor.take("\\\\", '\\"', "\\", '"')) not in ('"', ""):
        yield from cursor.skip(_IN_STRING)


def _tagged(
    cursor: Cursor, functions: Mapping[str, Function], pieces: CallPieces
) -> Wait[ToolCall]:
    name, texts = (yield from _rest_of_tag(cursor)), {}
    _, root, is_strict = functions.get(name) or Function(name, {}, False)
    known = properties(root, {})
    pieces.begin(name, shown := Members())
    yield from cursor.skip()
    while (yield from cursor.take(PARAMETER)):
        key = yield from _rest_of_tag(cursor)
        others = [other for other in known if other != key and other not in texts]
        # If several alternatives have the key, its type is known only at the call's end.
        is_settled = key not in known or len(known[key]["anyOf"]) == 1
        if is_settled:
            reading = Reading.of(known.get(key), root)
            shown.grow(key, _string_pieces(cursor, cursor.at, reading))
        texts[key] = yield from _tagged_value(cursor, others, is_strict)
        if is_settled:
            shown.add(key, _typed(texts[key], reading))
        yield from cursor.skip()
        yield from cursor.take(END_PARAMETER)
        yield from cursor.skip()
    if not (yield from cursor.take(formats.END_FUNCTION)):
        raise NoCallError
    # Any argument may tell which alternative of the schema gives the others their types.
    known = properties(root, {key: [text] for key, text in texts.items()})
    readings = {key: Reading.of(known.get(key), root) for key in texts}
    return _call(name, {key: _typed(text, readings[key]) for key, text in texts.items()})


def _tagged_value(cursor: Cursor, other_keys: list[str], is_strict: bool) -> Wait[str]:
    """Reads a value up to its closing tag, or the next tag. On its own lines it may hold tags."""
    start, ends = cursor.at, [END_PARAMETER]
    if is_strict and (yield from cursor.take("\n")):  # Its grammar forgets no closer.
        ends = [f"\n{END_PARAMETER}"]
    elif (yield from cursor.peek("\n")):
        tags = [*ends, formats.END_FUNCTION, *(f"{PARAMETER}{key}>" for key in other_keys)]
        ends = [*(f"\n{tag}" for tag in tags), f"{END_PARAMETER}\n<"]
    if not (yield from cursor.seek(*ends)):
        raise NoCallError
    return cursor.text[start : cursor.at].removeprefix("\n")


def _string_pieces(cursor: Cursor, start: int, reading: Reading) -> Iterator[str]:
    """Yields what is new of the value that is being read, once it can only be a string."""
    while "null".startswith(text := cursor.text[start : cursor.at].removeprefix("\n")):
        yield ""
    if not reading.is_text or text.startswith((*reading.brackets,)):
        return
    while True:
        start = cursor.at
        yield text
        text = cursor.text[start : cursor.at]


def _typed(text: str, reading: Reading) -> Any:
    try:
        return text if reading.is_string(text) else loads(text)
    except NoCallError:
        return WORDS.get(text, text)


def _rest_of_tag(cursor: Cursor) -> Wait[str]:
    name = yield from cursor.run(_KEY)
    if not (yield from cursor.take(">")):
        raise NoCallError
    return name
