"""Token Recycling: the target's own best successors of a token, from when it last scored it."""

from collections.abc import Sequence

from specc.runtime.engines.base import Scores
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import FreeDrafter

_SUCCESSORS = 4
_CARRY_OVER = 0.3  # how much of a probability tends to hold in another context


class RecyclingDrafter(FreeDrafter):
    """One serves all of a model's requests. Rejected nodes teach it as much as accepted ones."""

    name = "recycling"

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._successors: dict[int, tuple[list[int], list[float]]] = {}

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        known = (self._successors.get(draft.tree.tokens[node], ([], [])) for node in nodes)
        return [
            [
                Guess(token, rank, probabilities[rank], _CARRY_OVER * probabilities[rank])
                for rank, token in enumerate(tokens[:children])
            ]
            for tokens, probabilities in known
        ]

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        for node, best in zip(scored, scores.top_k(_SUCCESSORS, self._vocab_size), strict=True):
            token = draft.tree.tokens[node]
            self._successors[token] = (best.tokens.tolist(), best.probabilities.tolist())
