"""Plans the steps of one line-up of requests: their draft calls, and the rows of each pass."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from specc.runtime.engines.cuda.buckets import Capacity, power_of_two
from specc.runtime.engines.cuda.step.records import (
    MAX_CALLS,
    MAX_PATH,
    DraftCall,
    Level,
    StepPlan,
    TreePlan,
)
from specc.runtime.speculation.resident.budget import Demand, RowBudget
from specc.runtime.speculation.resident.request import ResidentRequest

_STEPS_PER_BUDGET = 6
_FEEDING_MARGIN = 1.25  # A draft model gets rows for this many times the last step's tokens.
_FREE_LEVEL_ROWS = 256  # A level has rows for every sequence, even if few of them use that call.


class LineUp:
    """The requests that share a step, in the order of their places. It lasts until they change."""

    def __init__(
        self, requests: Sequence[ResidentRequest], budget: RowBudget, capacity: Capacity
    ) -> None:
        self.requests = requests
        self.seats = np.array([request.seat for request in requests])
        self.shaped = [place for place, r in enumerate(requests) if not r.options.keeps_logits]
        self.constrained = [request for request in requests if request.options.is_constrained]
        self.logprobs = {
            place: request.options.logprobs
            for place, request in enumerate(requests)
            if request.options.logprobs is not None
        }
        self._samples = any(request.options.temperature for request in requests)
        self._budget, self._capacity = budget, capacity
        # The seats that a call would serve, by its model and their tree. `auto` has no widths.
        self._groups: dict[tuple[int, tuple[int, ...] | None], list[int]] = {}
        nodes: Counter[bool] = Counter()
        for request, seat in zip(requests, self.seats.tolist(), strict=True):
            widths = None if request.widths is None else tuple(request.widths)
            nodes[widths is None] += request.max_nodes
            for model in request.models if request.max_nodes else ():
                self._groups.setdefault((model, widths), []).append(seat)
        trees = sum(request.widths is None for request in requests)
        self.demand = Demand(len(requests), trees, len(requests) + nodes[False], nodes[True])
        self._rows = self._steps = 0
        self._plans: Mapping[int, TreePlan] | None = None
        self._calls: list[tuple[int, TreePlan]] = []

    def plan(self, orders: np.ndarray, tokens: int, unfed: Mapping[int, int]) -> StepPlan:
        """Takes the last step's tokens, and those that each model has yet to be fed."""
        if not self._steps % _STEPS_PER_BUDGET:
            self._rows, plans = self._budget.plan(self.demand)
            if plans != self._plans:
                self._plans, self._calls = plans, self._assign_calls(orders, plans)
        self._steps += 1
        usual = max(int(tokens * _FEEDING_MARGIN) + MAX_PATH, len(self.requests))
        calls = []
        for model, plan in self._calls:
            blocks = len(self.requests) * self._budget.models[model].model.block_size
            rows = self._capacity.padded_rows(usual + blocks + unfed.get(model, 0))
            calls.append(DraftCall(model, plan, rows))
        return StepPlan(tuple(calls), self._rows, self._samples)

    def _assign_calls(
        self, orders: np.ndarray, plans: Mapping[int, TreePlan]
    ) -> list[tuple[int, TreePlan]]:
        calls: list[tuple[int, TreePlan]] = []
        numbers = orders["drafts"]["call"]
        numbers[:] = -1
        for (model, widths), seats in self._groups.items():
            plan = plans.get(model) if widths is None else self._fixed_plan(widths, len(seats))
            block = self._budget.models[model].model.block_size
            fits = block * power_of_two(len(self.requests)) <= self._capacity.limits.rows // 2
            if plan is not None and fits and len(calls) < MAX_CALLS:
                numbers[seats, model] = len(calls)
                calls.append((model, () if block else plan))
        return calls

    def _fixed_plan(self, widths: Sequence[int], members: int) -> TreePlan:
        """The levels that a draft model must score, as far as their rows are within bounds."""
        sequences, limit = power_of_two(len(self.requests)), self._capacity.limits.rows
        return tuple(
            Level(children, nodes)
            for children, nodes in zip(widths[:-1], accumulate(widths, mul), strict=False)
            if sequences * nodes <= min(max(_FREE_LEVEL_ROWS, 2 * members * nodes), limit)
        )
