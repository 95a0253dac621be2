"""A budget is what one request's tree may cost in a step of `auto`. A `Growth` spends it."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from specc.runtime.execution.costs import CostShare
from specc.runtime.speculation.drafters.base import Drafter

USUAL_NODES = 64  # All trees of a batch have this many together, unless rows are very cheap.
_SUREST = 0.9  # Few guesses are likelier, and those gain less than the search costs.
PROBE_SHARE = 0.03  # This much of the time may go to trying a dropped draft model again.
GOOD_CHANCE = 0.85  # A good drafter's first guess is accepted this often.


class Budget(NamedTuple):
    target: CostShare  # This request's part of the target's pass.
    price: float  # The tokens that one second is worth.
    max_nodes: int
    steps_left: float  # The steps that the request would take to reach its `max_tokens`.

    @property
    def has_room(self) -> bool:
        """Whether very likely guesses would pay, alone or in the largest tree."""
        plain = self.target.seconds(1)
        return any(
            self.price * (self.target.seconds(1 + nodes) - plain) < _SUREST * nodes
            for nodes in (1, self.max_nodes)
        )

    def row_cost(self, rows: int) -> float:
        """The cost in tokens of one more node in a tree that has this many rows."""
        return self.price * (self.target.seconds(rows + 1) - self.target.seconds(rows))

    def best(self, ranked: Sequence[float]) -> tuple[int, float]:
        """Returns the best number of nodes with these falling chances, and its tokens less time.

        Where rows bring in more experts, the first rows cost the most, so a loss may be made up.
        """
        target, price, max_nodes, _ = self
        tokens, seconds = 0.0, target.seconds(1)
        best, marginal = (0, -price * seconds), inf
        for size, chance in enumerate(ranked[:max_nodes], 1):
            before, marginal = marginal, target.seconds(size + 1) - seconds
            if chance <= price * marginal and marginal >= before:
                break
            tokens, seconds = tokens + chance, seconds + marginal
            if tokens - price * seconds > best[1]:
                best = size, tokens - price * seconds
        return best

    def share_of(self, model: Drafter, depth: int = 0) -> CostShare:
        """This request's part of a draft model's pass. The deeper the level, the fewer share it."""
        assert model.costs
        sharers = max(self.target.requests // (depth + 1), 1)
        return CostShare(model.costs, sharers, 0, model.least_rows)
