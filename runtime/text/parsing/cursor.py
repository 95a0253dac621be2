"""Reads text that is still arriving.

A reader is a generator that yields whenever it needs more. So it is written as if it had the whole
text, and what it finds cannot depend on where the pieces were cut.
"""

import re
from collections.abc import Generator
from typing import TypeVar

Found = TypeVar("Found")
Wait = Generator[None, None, Found]

_SPACE = re.compile(r"\s*")


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.dropped = 0  # The number of characters before `text`.

    @property
    def is_spent(self) -> bool:
        return self.ended and self.at == len(self.text)

    def drop(self, length: int) -> str:
        """Removes and returns text that the cursor has passed."""
        taken, self.text = self.text[:length], self.text[length:]
        self.at, self.dropped = self.at - length, self.dropped + length
        return taken

    def peek(self, *markers: str) -> Wait[str]:
        """Returns the marker that comes next, or an empty string."""
        for marker in markers:
            while not self.text.startswith(marker, self.at):
                if self.ended or not marker.startswith(self.text[self.at : self.at + len(marker)]):
                    break
                yield
            else:
                return marker
        return ""

    def take(self, *markers: str) -> Wait[str]:
        marker = yield from self.peek(*markers)
        self.at += len(marker)
        return marker

    def skip(self, run: re.Pattern[str] = _SPACE) -> Wait[None]:
        """Passes any number of the characters of one class."""
        while True:
            found = run.match(self.text, self.at)
            self.at = found.end() if found else self.at
            if self.ended or self.at < len(self.text):
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Wait[str]:
        """Like `skip`, and returns what it has passed."""
        start = self.at
        yield from self.skip(characters)
        return self.text[start : self.at]

    def seek(self, *markers: str) -> Wait[str]:
        """Stops before the first marker and returns it, or else at the end."""
        starts = re.escape("".join(marker[0] for marker in markers))
        others = re.compile(f"[^{starts}]*" if markers else "(?s:.*)")
        while True:
            yield from self.skip(others)
            if (marker := (yield from self.peek(*markers))) or self.is_spent:
                return marker
            self.at += 1
