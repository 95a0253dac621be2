"""Drafting from earlier requests: what followed the same tokens in them (SuffixDecoding)."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specc.runtime.engines.scores import Scores
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import SUFFIX_INDEX_TOKENS
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter
from specc.runtime.speculation.tree import ROOT

_LONGEST = 32  # A match of more tokens counts as one of this many.
_MATCHES = 32  # At most this many matches vote.
_BORDER = -1  # This stands between two requests' tokens.
# The odds that a match goes on, for each of its tokens: 3 tokens give 0.5, and 20 give 0.87.
_ODDS_PER_TOKEN = 1 / 3


class Match(NamedTuple):
    length: int
    end: int  # The position in the index of the token that followed the match.


class SuffixIndex:
    """The latest requests' tokens, end to end. A search is a few vectorised passes over them."""

    def __init__(self, capacity: int = SUFFIX_INDEX_TOKENS) -> None:
        self._capacity = capacity
        self.tokens = np.array([_BORDER], np.int32)  # The array is replaced, never changed.

    def add(self, tokens: Sequence[int]) -> None:
        joined = np.concatenate([self.tokens, tokens, [_BORDER]], dtype=np.int32)
        self.tokens = joined[-self._capacity :].copy()
        self.tokens[0] = _BORDER  # Every match stops here at the latest.

    def matches(self, tokens: Sequence[int]) -> list[Match]:
        """Finds where the last tokens occurred before. Longer and then later matches come first."""
        ends, by_length = np.flatnonzero(self.tokens == tokens[-1]) + 1, []
        for length in range(1, min(len(tokens), _LONGEST) + 1):
            if not len(ends := ends[self.tokens[ends - length] == tokens[-length]]):
                break
            by_length.append(ends[: -_MATCHES - 1 : -1].tolist())
        found: dict[int, Match] = {}
        while by_length and len(found) < _MATCHES:
            length = len(by_length)
            found |= {end: Match(length, end) for end in by_length.pop() if end not in found}
        return list(found.values())[:_MATCHES]


class SuffixDrafter(FreeDrafter):
    """Searches once a step. A node inherits those of its parent's matches that go on with it."""

    name = "suffix"

    def __init__(self, index: SuffixIndex) -> None:
        self.index = index
        self._searched = index.tokens  # Other requests may add to the index during a step.
        self._matches: dict[int, list[Match]] = {}  # The matches that each node's path continues.
        self._tokens: Sequence[int] = ()
        self._new: Sequence[int] = ()
        self._indexed = 0

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        if not self._matches:
            self._searched = self.index.tokens
            self._matches[ROOT] = self.index.matches(draft.tokens)
        return [self._vote(self._matches_at(draft, node))[:children] for node in nodes]

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        self._tokens, self._new = tokens, ()

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        self._tokens, self._new, self._matches = draft.tokens, tokens, {}

    def release(self) -> None:
        """Indexes the request's new tokens, with enough earlier ones for them to be matched."""
        tokens = [*self._tokens, *self._new]
        if len(tokens) > self._indexed:
            self.index.add(tokens[max(self._indexed - _LONGEST, 0) :])
            self._indexed = len(tokens)

    def _matches_at(self, draft: Draft, node: int) -> list[Match]:
        if node not in self._matches:
            self._matches[node] = [
                Match(min(length + 1, _LONGEST), end + 1)
                for length, end in self._matches_at(draft, draft.tree.parents[node])
                if self._searched.item(end) == draft.tree.tokens[node]
            ]
        return self._matches[node]

    def _vote(self, matches: Sequence[Match]) -> list[Guess]:
        """Each match adds its odds to its next token, against odds of 1 that all are wrong."""
        odds: dict[int, float] = defaultdict(float)
        for length, end in matches:
            if 2 * length > matches[0].length:  # Many short matches must not outvote a long one.
                odds[self._searched.item(end)] += length * _ODDS_PER_TOKEN
        total = 1 + sum(odds.values())
        odds.pop(_BORDER, None)
        ranked = sorted(odds, key=odds.__getitem__, reverse=True)
        return [Guess(t, rank, odds[t] / total, odds[t] / total) for rank, t in enumerate(ranked)]
