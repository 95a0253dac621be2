"""`--tree auto` on a GPU: the rows of the whole batch, and the levels of each draft model.

The GPU gives the rows to the likeliest nodes of any request. The host only chooses how many there
are, from how likely the nodes of the last steps were.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from specc.runtime.engines.cuda.buckets import Capacity, power_of_two
from specc.runtime.engines.cuda.step.records import BINS_PER_HALVING, CHANCE_BINS, Level, TreePlan
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import GROWN_CHILDREN
from specc.runtime.speculation.shapes.budget import GOOD_CHANCE, PROBE_SHARE

_CHANCES = 0.5 ** ((np.arange(CHANCE_BINS) + 0.5) / BINS_PER_HALVING)  # The middle of each bin.
_FIRST_NODES = 0.5  # At first, a tree is taken to have this many nodes in each bin.
_REMEMBERED_TREES = 8
_FIRST_CHOICE, _FIRST_CHOICE_WEIGHT, _REMEMBERED_GUESSES = 0.7, 5, 25
_USELESS = 0.14  # A model whose first guess is right less often is dropped, however cheap it is.
_MAX_LEVELS = 8
_WIDE_TREES = 8  # In a batch of more requests than this, the GPU grows only chains.
_LATER_CHOICES = 0.3  # Where a model's first guess is wrong, a later one is right this often.
_PROBE_STEPS = 2  # A probe is charged the time of this many steps, so that it stays rare.


class Demand(NamedTuple):
    sequences: int
    trees: int  # This many of them use `auto`.
    rows: int  # The roots, and the nodes of fixed trees.
    nodes: int  # The most that the trees of `auto` may add.


class RowBudget:
    def __init__(self, target: Runner, models: Mapping[int, Runner], capacity: Capacity) -> None:
        self._target, self.models, self._capacity = target, models, capacity
        self._nodes = np.full(CHANCE_BINS, _FIRST_NODES)  # A recent tree's, in each bin.
        self._first_choices = dict.fromkeys(models, _FIRST_CHOICE)
        self._guesses = dict.fromkeys(models, _FIRST_CHOICE_WEIGHT)
        self._probe_seconds = dict.fromkeys(models, 0.0)  # The time saved up for trying it again.
        self._plans: dict[int, TreePlan] = {}

    def plan(self, demand: Demand) -> tuple[int, dict[int, TreePlan]]:
        """Returns the batch's rows, and the levels below the root for each model that is asked."""
        if not demand.nodes:
            return demand.rows, {}
        seconds = self._target.costs.seconds
        drafting = sum(self._seconds(m, 1 + len(plan), demand) for m, plan in self._plans.items())
        sizes = [*self._sizes(demand)]
        nodes, tokens = np.cumsum([self._nodes, self._nodes * _CHANCES], axis=1) * demand.trees
        gains = np.interp(np.subtract(sizes, demand.rows), [0, *nodes], [0, *tokens]).tolist()
        # A second is priced at the best rate of tokens. Of equally good sizes, the least wins.
        price, negated = max(
            ((demand.sequences + gain) / (seconds(rows) + drafting), -rows)
            for rows, gain in zip(sizes, gains, strict=True)
        )
        rows, self._plans = -negated, {}
        row_cost = price * (seconds(rows + 1) - seconds(rows))
        for model, first_choice in self._first_choices.items():
            if passes := self._passes(model, first_choice, demand, price, row_cost):
                level = Level(GROWN_CHILDREN, self._width(model, demand))
                self._plans[model] = (level,) * (passes - 1)
                self._probe_seconds[model] = 0.0
            elif self._probe_seconds[model] >= _PROBE_STEPS * seconds(rows) and self._passes(
                model, GOOD_CHANCE, demand, price, row_cost
            ):
                self._plans[model], self._probe_seconds[model] = (), 0.0
        return rows, self._plans

    def learn(
        self, summary: np.void, trees: int, seconds: float, drafting: Mapping[int, float]
    ) -> None:
        """Takes a step's summary, its time in the target, and its time in each draft model."""
        weight = trees / (trees + _REMEMBERED_TREES)
        self._nodes += (summary["chances"] / trees - self._nodes) * weight
        guesses, hits = summary["first_guesses"].tolist(), summary["first_hits"].tolist()
        for model, rate in self._first_choices.items():
            self._probe_seconds[model] += PROBE_SHARE * seconds - drafting[model]
            total = self._guesses[model] + guesses[model]
            self._first_choices[model] += (hits[model] - rate * guesses[model]) / total
            self._guesses[model] = min(total, _REMEMBERED_GUESSES)

    def _sizes(self, demand: Demand) -> Iterator[int]:
        """A pass costs as much as its bucket, so only full buckets are worth weighing."""
        limits = self._capacity.limits
        most = min(demand.rows + min(demand.nodes, limits.tree_nodes), limits.rows)
        yield (rows := self._capacity.padded_rows(demand.rows))
        while rows < most:
            yield (rows := self._capacity.padded_rows(rows + 1))

    def _passes(
        self, model: int, first_choice: float, demand: Demand, price: float, row_cost: float
    ) -> int:
        """How many of this model's passes pay. A GPU cannot stop where the model is unsure."""
        later = _LATER_CHOICES if self._width(model, demand) > 1 else 0
        chance = first_choice + (1 - first_choice) * later
        cost = price * self._seconds(model, 1, demand) / demand.trees
        most = min(_MAX_LEVELS, demand.nodes // demand.trees) if first_choice > _USELESS else 0
        gains = [max(chance ** (level + 1) - row_cost, 0) for level in range(most)]
        if block := self.models[model].model.block_size:
            return int(sum(gains[:block]) > cost)
        return sum(gain > cost for gain in gains)

    def _seconds(self, model: int, passes: int, demand: Demand) -> float:
        runner = self.models[model]
        rows = runner.model.block_size or self._width(model, demand)
        return passes * runner.costs.seconds(power_of_two(demand.sequences) * rows)

    def _width(self, model: int, demand: Demand) -> int:
        """A recurrent model grows only chains, since its tail has few entries for each sequence."""
        is_narrow = demand.sequences > _WIDE_TREES or self.models[model].pool.state_pools
        return 1 if is_narrow else GROWN_CHILDREN
