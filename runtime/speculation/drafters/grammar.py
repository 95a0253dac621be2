"""Proposes the text that a request's grammar forces, such as a schema's keys."""

from collections.abc import Sequence

import numpy as np

from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter


class GrammarDrafter(FreeDrafter):
    name = "grammar"

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        return [_forced(draft, node) for node in nodes]


def _forced(draft: Draft, node: int) -> list[Guess]:
    mask = draft.draftable(node)
    if mask is None or np.count_nonzero(mask) != 1:
        return []
    return [Guess(int(mask.argmax()), 0, 1.0, 0.99)]
