"""Finds stop strings in text that is still growing."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

_MARKS = range(0xD800, 0xE000)  # These are surrogates, which no decoded text holds.
_UNMARKED = dict.fromkeys(_MARKS)


class Stops:
    """A request's stop strings, which may spell control tokens that the answer's text leaves out.

    Such a token is searched for as a one-character mark, which is removed afterwards.
    """

    def __init__(self, stops: Sequence[str], controls: Mapping[int, str]) -> None:
        joined = "\0".join(stops)
        named = [token for token, name in controls.items() if name in joined] if stops else []
        named.sort(key=lambda token: -len(controls[token]))
        self.marks = dict(zip(named, map(chr, _MARKS), strict=False))
        marked = list(stops)
        for token, mark in self.marks.items():
            marked = [stop.replace(controls[token], mark) for stop in marked]
        self._stops = dict(zip((*marked, *stops), 2 * [*stops], strict=True))  # By their spellings.
        self.spellings = sorted(self._stops)

    def find(self, text: str) -> int | None:
        return min((at for stop in self.spellings if (at := text.find(stop)) >= 0), default=None)

    def at_start_of(self, text: str) -> str:
        """Returns the stop string that `find` has found, as the request gave it."""
        return self._stops[next(filter(text.startswith, self.spellings))]

    def safe_length(self, text: str) -> int:
        """Returns the length of the text's prefix that can never become part of a stop string."""
        for start in range(len(text)):
            nearest = bisect_left(self.spellings, text[start:])
            if nearest < len(self.spellings) and self.spellings[nearest].startswith(text[start:]):
                return start
        return len(text)

    def unmarked(self, text: str) -> str:
        return text.translate(_UNMARKED) if self.marks else text
