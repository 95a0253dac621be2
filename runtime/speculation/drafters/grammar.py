"""Proposes the text that a request's grammar forces, such as a schema's keys."""

from collections.abc import Sequence

import numpy as np

from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter
from specc.runtime.text.grammar.matcher import Mask


class GrammarDrafter(FreeDrafter):
    name = "grammar"

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        tokens = (forced_token(draft.draftable(node)) for node in nodes)
        return [[] if token is None else [Guess(token, 0, 1.0, 0.99)] for token in tokens]


def forced_token(mask: Mask | None) -> int | None:
    """Returns the token that a mask allows, if it allows only one."""
    return None if mask is None or np.count_nonzero(mask) != 1 else int(mask.argmax())
