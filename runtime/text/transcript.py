"""Collects an answer's tokens and text, and holds back whatever may begin a stop string."""

from collections import deque

from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.stops import Stops


class Transcript:
    def __init__(self, detokenizer: Detokenizer, stops: Stops) -> None:
        self.tokens: list[int] = []
        self.offsets: list[int] = []  # Where each token's first character lies in the text.
        self.stopped = False
        self.stop: str | None = None  # The stop string that has ended it.
        self._detokenizer = detokenizer
        self._stops = stops
        self._length = 0  # The text's length, without the marks of control tokens.
        self._parts: list[str] = []  # The settled text.
        self._held = ""  # The text that is held back, with its marks.
        self._searched = 0  # The number of characters before `_held`, with marks.
        self._settled = (0, 0)  # The last settled end of a token: its marked offset, and its count.
        self._borders: deque[tuple[int, int]] = deque()  # The later ends of tokens.

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def push(self, token: int) -> None:
        abandoned, text = self._detokenizer.push(token)
        if abandoned:
            self._append(abandoned)
        if not self.stopped:
            self.tokens.append(token)
            self.offsets.append(self._length)
            self._append(self._stops.marks.get(token, text))

    def settle(self, final: bool) -> tuple[str, slice]:
        """Returns the text and tokens that are now certain, with no part of a stop string."""
        may_stop = self._stops.spellings and not final
        length = self._stops.safe_length(self._held) if may_stop else len(self._held)
        self._parts.append(self._stops.unmarked(self._held[:length]))
        self._held, self._searched = self._held[length:], self._searched + length
        first = self._settled[1]
        while self._borders and self._borders[0][0] <= self._searched:
            self._settled = self._borders.popleft()
        end = len(self.tokens) if final else self._settled[1]
        return self._parts[-1], slice(first, end)

    def _append(self, text: str) -> None:
        if not text:
            return
        self._held += text
        self._length += len(self._stops.unmarked(text) if self._stops.marks else text)
        self._borders.append((self._searched + len(self._held), len(self.tokens)))
        if self._stops.spellings and (cut := self._stops.find(self._held)) is not None:
            self.stop = self._stops.at_start_of(self._held[cut:])
            self.stopped, self._held = True, self._held[:cut]
            borders = (self._settled, *self._borders)
            fewest = next(tokens for end, tokens in borders if end >= self._searched + cut)
            del self.tokens[fewest:], self.offsets[fewest:]
