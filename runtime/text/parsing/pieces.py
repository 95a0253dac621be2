"""Gives out a tool call's arguments as JSON while the model still writes them, in any notation.

The closing brace comes only once the whole call has been read. So the pieces of a call that turns
out to be broken, or is cut off, never add up to valid JSON.
"""

import json
import re
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from specc.runtime.results import ToolCall
from specc.runtime.text.parsing.cursor import Cursor
from specc.runtime.text.parsing.formats import new_call_id
from specc.runtime.values import Json

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')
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
    def so_far(self) -> str:
        """Returns the start of their JSON. Each result continues the one before."""

    def whole(self, arguments: Json) -> str: ...


class WrittenJson:
    """Arguments that the model writes as JSON. The cursor has just passed their opening brace."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._start = cursor, cursor.at - 1
        self._end: int | None = None

    def close(self) -> None:
        """The cursor has just passed their closing brace."""
        self._end = self._end or self._cursor.at - 1

    def so_far(self) -> str:
        text = self._cursor.text[self._start : self._end or self._cursor.at]
        return _STRING.sub(lambda s: s[0].translate(_ESCAPES), text)  # Models leave line breaks.

    def whole(self, arguments: Json) -> str:
        return self.so_far() + "}"


class Members:
    """Arguments in another notation, whose reader reports them one by one."""

    def __init__(self) -> None:
        self._settled: Json = {}
        self._text = "{"
        self._growing: tuple[str, Callable[[], str]] | None = None

    def grow(self, key: str, string_so_far: Callable[[], str]) -> None:
        self._growing = key, string_so_far

    def add(self, key: str, value: Any) -> None:
        self._text += self._member(key, value)
        self._settled[key], self._growing = value, None

    def so_far(self) -> str:
        if self._growing and (string := self._growing[1]()):
            return self._text + self._member(self._growing[0], string).removesuffix('"')
        return self._text

    def whole(self, arguments: Json) -> str:
        for key, value in arguments.items():
            if key not in self._settled or self._settled[key] != value:
                self.add(key, value)
        return self._text + "}"

    def _member(self, key: str, value: Any) -> str:
        return f"{', ' if self._settled else ''}{_dumps(key)}: {_dumps(value)}"


class CallPieces:
    """Follows the call that is being read. Of a list of calls, that is only the first."""

    def __init__(self, offered: Container[str]) -> None:
        self._offered = offered
        self._new: list[CallPiece] = []
        self._open: tuple[CallPiece, Arguments] | None = None  # The piece has all that was given.
        self._is_first = True

    def begin(self, name: str, arguments: Arguments) -> None:
        if self._is_first and name in self._offered:
            self._open = CallPiece(new_call_id(), name, "", ends=False), arguments
        self._is_first = False

    def take(self) -> list[CallPiece]:
        """Returns what is new since the last time."""
        if self._open:
            self._give(self._open[1].so_far())
        new, self._new = self._new, []
        return new

    def end(self, calls: Sequence[ToolCall]) -> list[ToolCall]:
        """Finishes the calls that have been read, and returns them with their pieces' ids."""
        followed = []
        if self._open:
            (given, arguments), first = self._open, calls[0]
            text = arguments.whole(first.arguments)
            if given.name == first.name and _is_json_of(text, first.arguments):
                self._give(text, ends=True)
                followed, self._open = [replace(first, id=given.id)], None
        self.abandon()
        self._new += map(CallPiece.whole, calls[len(followed) :])
        return [*followed, *calls[len(followed) :]]

    def abandon(self) -> bool:
        """Leaves the call unfinished, and returns whether it has pieces."""
        if was_open := self._open:
            self._give(was_open[1].so_far())
        self._open, self._is_first = None, True
        return was_open is not None

    def _give(self, text: str, ends: bool = False) -> None:
        assert self._open
        given, arguments = self._open
        if more := text[len(given.arguments) :]:
            more = more.encode(errors="replace").decode()  # An escape may be half of a pair.
            self._new.append(given._replace(arguments=more, ends=ends))
            self._open = given._replace(arguments=text), arguments


def _is_json_of(text: str, arguments: Json) -> bool:
    """It is not if, for example, the call goes on to give its arguments a second time."""
    try:
        return bool(json.loads(text) == arguments)
    except (ValueError, RecursionError):
        return False
