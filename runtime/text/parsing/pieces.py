"""Gives out a tool call's arguments as JSON while the model still writes them, in any notation.

The closing brace comes only once the whole call has been read. So the pieces of a call that turns
out to be broken, or is cut off, never add up to valid JSON.
"""

import json
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from specc.runtime.results import ToolCall
from specc.runtime.text.parsing.cursor import Cursor
from specc.runtime.text.parsing.formats import new_call_id
from specc.runtime.values import Json

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*("?)')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_dumps = partial(json.dumps, ensure_ascii=False)


class CallPiece(NamedTuple):
    id: str
    name: str
    arguments: str  # The next part of their JSON.
    ends: bool

    @classmethod
    def whole(cls, call: ToolCall) -> "CallPiece":
        return cls(call.id, call.name, _dumps(call.arguments), ends=True)


class Arguments(Protocol):
    def more(self) -> str:
        """Returns what has been added to their JSON since the last call."""

    def rest(self, arguments: Json) -> str:
        """Returns the end of their JSON, once they have all been read."""


class WrittenJson:
    """Arguments that the model writes as JSON. The cursor has just passed their opening brace."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._start = cursor, cursor.at - 1
        self._end: int | None = None
        self._quote = ""  # It is a quote if the last piece ended inside a string.

    def close(self) -> None:
        """The cursor has just passed their closing brace."""
        self._end = self._end or self._cursor.at - 1

    def more(self) -> str:
        end, quote = self._end or self._cursor.at, self._quote
        text, self._start = self._cursor.text[self._start : end], end
        return _STRING.sub(self._escaped, quote + text).removeprefix(quote)

    def rest(self, arguments: Json) -> str:
        return self.more() + "}"

    def _escaped(self, string: re.Match[str]) -> str:
        self._quote = "" if string[1] else '"'
        return string[0].translate(_ESCAPES)  # Models leave line breaks in strings.


class Members:
    """Arguments in another notation, whose reader reports them one by one."""

    def __init__(self) -> None:
        self._settled: Json = {}
        self._new = "{"
        self._growing: tuple[str, Iterator[str]] | None = None
        self._given = 0  # This much of the growing member's JSON has been given out.

    def grow(self, key: str, pieces: Iterator[str]) -> None:
        self._growing = key, pieces

    def add(self, key: str, value: Any) -> None:
        self._new += self._member(key, value)[self._given :]
        self._settled[key], self._growing, self._given = value, None, 0

    def more(self) -> str:
        new, self._new = self._new, ""
        if self._growing and (piece := next(self._growing[1], "")):
            written = _dumps(piece)[1:] if self._given else self._member(self._growing[0], piece)
            self._given += len(written) - 1
            return new + written.removesuffix('"')
        return new

    def rest(self, arguments: Json) -> str:
        for key, value in arguments.items():
            if key not in self._settled or self._settled[key] != value:
                self.add(key, value)
        return self.more() + "}"

    def _member(self, key: str, value: Any) -> str:
        return f"{', ' if self._settled else ''}{_dumps(key)}: {_dumps(value)}"


class CallPieces:
    """Follows the call that is being read. Of a list of calls, that is only the first."""

    def __init__(self, offered: Container[str]) -> None:
        self._offered = offered
        self._new: list[CallPiece] = []
        self._open: tuple[CallPiece, Arguments] | None = None
        self._given: list[str] = []  # The open call's pieces so far.
        self._is_first = True

    def begin(self, name: str, arguments: Arguments) -> None:
        if self._is_first and name in self._offered:
            self._open = CallPiece(new_call_id(), name, "", ends=False), arguments
            self._given = []
        self._is_first = False

    def take(self) -> list[CallPiece]:
        """Returns what is new since the last time."""
        if self._open:
            self._give(self._open[1].more())
        new, self._new = self._new, []
        return new

    def end(self, calls: Sequence[ToolCall]) -> list[ToolCall]:
        """Finishes the calls that have been read, and returns them with their pieces' ids."""
        followed = []
        if self._open:
            (given, arguments), first = self._open, calls[0]
            rest = arguments.rest(first.arguments)
            if given.name == first.name and _is_json_of(
                "".join(self._given) + rest, first.arguments
            ):
                self._give(rest, ends=True)
                followed, self._open = [replace(first, id=given.id)], None
        self.abandon()
        self._new += map(CallPiece.whole, calls[len(followed) :])
        return [*followed, *calls[len(followed) :]]

    def abandon(self) -> bool:
        """Leaves the call unfinished, and returns whether it has pieces."""
        if was_open := self._open:
            self._give(was_open[1].more())
        self._open, self._is_first = None, True
        return was_open is not None

    def _give(self, more: str, ends: bool = False) -> None:
        assert self._open
        if more:
            more = more.encode(errors="replace").decode()  # An escape may be half of a pair.
            self._new.append(self._open[0]._replace(arguments=more, ends=ends))
            self._given.append(more)


def _is_json_of(text: str, arguments: Json) -> bool:
    """It is not if, for example, the call goes on to give its arguments a second time."""
    try:
        return bool(json.loads(text) == arguments)
    except (ValueError, RecursionError):
        return False
