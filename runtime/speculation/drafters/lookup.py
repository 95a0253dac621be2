"""N-gram lookup: proposes what followed the longest earlier match of the last tokens."""

from collections.abc import Sequence

from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter

# The lengths of match that are tried, and how often each tends to go on correctly.
_CHANCES = {1: 0.18, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.72, 8: 0.8, 12: 0.87, 20: 0.93}


class LookupDrafter(FreeDrafter):
    name = "lookup"

    def __init__(self, quoted: Sequence[int] = ()) -> None:
        """It also searches `quoted`, the prompt's texts as a tool call would spell them."""
        self._haystack = ""  # Each token is one character, so that str.rfind does the searching.
        self._quoted = "".join(map(chr, quoted))

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        self._haystack += "".join(map(chr, draft.tokens[len(self._haystack) :]))
        paths = map(draft.tokens_below_root, nodes)
        return [self._continuation(self._haystack + "".join(map(chr, path))) for path in paths]

    def _continuation(self, text: str) -> list[Guess]:
        guesses, sources = [], [self._quoted, text]
        for length, chance in _CHANCES.items():
            while sources and (start := sources[0].rfind(text[-length:], 0, -1)) < 0:
                del sources[0]  # It has no longer match either.
            if not sources or length > len(text):
                break
            guesses = [Guess(ord(sources[0][start + length]), 0, chance, chance)]
        return guesses
