"""Has a GPU grow each draft model's tree in one call, and picks the nodes of `auto` from those.

A GPU's pass is so short that the host's own time counts too, so this does little for each node.
"""

from collections.abc import Collection, Sequence
from heapq import heappop, heappush

from specc.runtime.engines.base import Level, TreePlan
from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import CostShare
from specc.runtime.limits import GROWN_CHILDREN, MAX_GROWN_NODES
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.shapes.budget import GOOD_CHANCE, Growth
from specc.runtime.speculation.tree import ROOT

# The host's seconds for one request's step, for each row of its tree, and for a model's call.
_STEP_SECONDS, _ROW_SECONDS, _CALL_SECONDS = 7e-5, 3e-5, 1.5e-4
_SLOW_HOST = 4  # A rare node must pay even on a host that is this many times slower.
_RARE = 0.07  # A node with a lower chance counts as rare.
_USUAL_ROWS = 4  # Every node is charged what one more costs in a tree of this size.
_MAX_LEVELS = 8
_WIDE_TREES = 8  # In a batch of more requests than this, the GPU grows only chains.
_LATER_CHOICES = 0.3  # Where a model's first guess is wrong, a later one is right this often.
_SURE = 0.6  # A free drafter is this sure after a match of five tokens.
_WORTH_ASKING = 0.3  # A free drafter's guess is seldom likelier than this.
_PROBE_STEPS = 2  # A probe is charged the time of this many steps, so that it stays rare.


class DeviceGrowth(Growth):
    most_nodes = MAX_GROWN_NODES
    host_seconds = (_STEP_SECONDS, _ROW_SECONDS)

    def grow(self, draft: Draft, drafters: Sequence[Drafter], levels: int) -> Task[Collection[int]]:
        models, budget = [], self.budget
        for model in drafters:
            if not (levels and model.costs and model.reaches(len(draft.tokens))):
                continue
            costs = budget.share_of(model)
            plan = self._plan(self.acceptance.first_choices[model.name], costs)
            if self._asks(model, plan is not None, _PROBE_STEPS * budget.target.seconds(1)):
                plan = plan or ()
                draft.seconds += _CALL_SECONDS + costs.seconds(1)
                draft.seconds += len(plan) * costs.seconds(plan[0].nodes) if plan else 0
                yield from model.grow(draft, plan)
                models.append(model)
        free = [drafter for drafter in drafters if not drafter.costs]
        return self._pick(draft, models, free, levels)

    def repays(self, model: Drafter, first_choice: float, costs: CostShare) -> bool:
        return self._plan(first_choice, costs) is not None

    def _plan(self, first_choice: float, costs: CostShare) -> TreePlan | None:
        """The levels that pay below the root, or None if the call does not.

        They are settled before the call, because a GPU cannot stop where the model is unsure.
        """
        width, price = GROWN_CHILDREN if costs.requests <= _WIDE_TREES else 1, self.budget.price
        chance = first_choice + (1 - first_choice) * (_LATER_CHOICES if width > 1 else 0)
        cost = price * costs.seconds(width) + self.budget.row_cost(_USUAL_ROWS)
        most = min(_MAX_LEVELS, self.budget.max_nodes)
        gains = [gain for depth in range(most) if (gain := chance ** (depth + 1) - cost) > 0]
        if first_choice < 2 * _RARE or sum(gains) <= price * _CALL_SECONDS:
            return None
        return (Level(GROWN_CHILDREN, width),) * (len(gains) - 1)

    def _pick(
        self, draft: Draft, models: Sequence[Drafter], free: Sequence[Drafter], levels: int
    ) -> set[int]:
        """Keeps the likeliest node that is left, until none is worth its row."""
        budget, kept, waiting = self.budget, set[int](), [(-1.0, ROOT)]
        floor = min(_SLOW_HOST * _ROW_SECONDS * budget.price, _RARE)
        least = max(budget.row_cost(_USUAL_ROWS), floor)
        while waiting and len(kept) <= budget.max_nodes:
            negated, node = heappop(waiting)
            kept.add(node)
            if draft.tree.depths[node] < levels and -negated * GOOD_CHANCE > least:
                _expand(draft, node, models, free, needed := least / -negated)
                for child, chance in self.acceptance.chances(draft, node).items():
                    if chance > needed:
                        heappush(waiting, (negated * chance, child))
        return kept


def _expand(
    draft: Draft, node: int, models: Sequence[Drafter], free: Sequence[Drafter], needed: float
) -> None:
    """Adds the guesses after a node that may have the needed chance, once they are calibrated.

    Where a model has guesses, a free drafter goes on only from a guess that it was sure of.
    """
    for model in models:
        if guesses := model.guesses_at(draft, node, needed / 2):
            draft.add(node, model.name, guesses)
    asks_all = node == ROOT or (needed < _WORTH_ASKING and not draft.tree.children[node])
    own = draft.guesses[node]
    for drafter in free:
        if asks_all or (drafter.name in own and own[drafter.name].chance > _SURE):
            draft.add(node, drafter.name, drafter.guesses_at(draft, node, needed / 2))
