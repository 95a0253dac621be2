"""Token Recycling: proposes the target's best tokens from the last time that it scored a token."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.scores import Scores
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter
from specc.runtime.speculation.tree import ROOT

_SUCCESSORS = 4
_CARRY_OVER = 0.3  # About this much of a probability holds in another context.


class RecyclingDrafter(FreeDrafter):
    """Learns from every node that the target scores, whether it was accepted or not."""

    name = "recycling"

    def __init__(self, vocab_size: int) -> None:
        self._shape = (vocab_size, min(_SUCCESSORS, vocab_size))

    # The tables are made on first use, since each request in a long queue may have its own.
    @cached_property
    def _successors(self) -> NDArray[np.int32]:
        return np.zeros(self._shape, np.int32)

    @cached_property
    def _probabilities(self) -> NDArray[np.float32]:
        return np.zeros(self._shape, np.float32)  # A row is 0 until its token has been scored.

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        return [self._guesses(draft.tree.tokens[node])[:children] for node in nodes]

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        if self.name not in draft.asked[ROOT]:  # Under heavy load, it would only cost time.
            return
        rows = scores.top_k(_SUCCESSORS, len(self._successors))
        for node, best in zip(scored, rows, strict=True):
            token = draft.tree.tokens[node]
            self._successors[token], self._probabilities[token] = best.tokens, best.probabilities

    def _guesses(self, token: int) -> list[Guess]:
        known = zip(
            self._successors[token].tolist(), self._probabilities[token].tolist(), strict=True
        )
        return [Guess(t, rank, p, _CARRY_OVER * p) for rank, (t, p) in enumerate(known) if p > 0]
