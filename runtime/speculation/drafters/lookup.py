"""N-gram lookup: proposes what followed the longest earlier match of the last tokens."""

from collections.abc import Sequence

from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter

# The lengths of match that are tried, and how often each tends to go on correctly.
_CHANCES = {1: 0.18, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.72, 8: 0.8, 12: 0.87, 20: 0.93}


class LookupDrafter(FreeDrafter):
    name = "lookup"

    def __init__(self) -> None:
        self._haystack = ""  # Each token is one character, so that str.rfind does the searching.

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        self._haystack += "".join(map(chr, draft.tokens[len(self._haystack) :]))
        paths = map(draft.tokens_below_root, nodes)
        return [_continuation(self._haystack + "".join(map(chr, path))) for path in paths]


def _continuation(haystack: str) -> list[Guess]:
    guesses = []
    for length, chance in _CHANCES.items():
        start = haystack.rfind(haystack[-length:], 0, -1)
        if start < 0:
            break
        guesses = [Guess(ord(haystack[start + length]), 0, chance, chance)]
    return guesses
