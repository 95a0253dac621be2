"""`--tree auto`: keeps the nodes, levels and drafters that are worth their time on this machine.

A node is worth its chance of being accepted, in tokens. Time is priced in tokens too, at the rate
that decoding has lately achieved. The tree with the most tokens less time is the fastest.

In a batch, a request pays its share of a pass in which every tree is as large as its own. So the
cheap rows are split evenly, and trees shrink as the load grows.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import chain, islice
from math import inf

from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import CostShare, PassCosts
from specc.runtime.limits import MAX_AUTO_DEPTH, MAX_TREE_NODES
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.shapes.acceptance import Acceptance
from specc.runtime.speculation.shapes.base import BatchLoad, Pace
from specc.runtime.speculation.shapes.staging import nodes_ahead
from specc.runtime.speculation.tree import ROOT

_CHILDREN = 4  # fixed, so that it is settled before any child is drawn
_USUAL_NODES = 64  # of all trees; it doubles while rows are so cheap that they take under 3 passes
_LEAST_NODES = 4  # of one request's share of them
_NODES_PER_EXPANDED = 10  # of one level
_ROOM_PER_NODE_AHEAD = 4  # they take room in the draft model's cache, so they count too
_SECOND_CHOICE = 0.2  # of the first choice's chance
_LEVELS_AHEAD = 2  # how far a better child is expected to carry
_PROBE_BUDGET = 0.03  # the share of time spent on finding out whether a dropped drafter now pays
_PROBE_SURCHARGE = 16  # rows; it makes probes rare where they would be cheap
_GOOD = 0.85  # a first choice's chance; where even that would not pay, nothing is probed
_CATCH_UP_STEPS = 64  # which share the cost of a late prefill, if the drafter will be asked in them


class AutoShape:
    def __init__(self, target: PassCosts, models: Iterable[str], tree_nodes: int) -> None:
        self._target = target
        self._tree_nodes = tree_nodes
        self._probe_seconds = dict.fromkeys(models, 0.0)
        self._acceptance = Acceptance(self._probe_seconds.keys())
        self._paces: dict[int, Pace] = defaultdict(Pace)

    def max_nodes(self, load: BatchLoad) -> int:
        """Pages are reserved for them, and under load that could keep another request waiting."""
        nodes = max(_USUAL_NODES // load.requests, _LEAST_NODES)
        costs = CostShare(self._target, load.requests)
        most = min(self._tree_nodes // load.trees, load.max_nodes, MAX_TREE_NODES)
        while nodes < most and costs.seconds(nodes) < 3 * costs.seconds(1):
            nodes *= 2
        return min(nodes, most)

    def wants(self, drafter: Drafter, load: BatchLoad) -> bool:
        if drafter.costs is None:
            return True
        selection = self._selection(BatchLoad(load.requests, 0, load.requests))
        costs = CostShare(drafter.costs, load.requests, least_rows=drafter.least_rows)
        return selection.repays(drafter, self._acceptance.first_choices[drafter.name], costs)

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        selection = self._selection(load)
        seconds = 0.0
        # An expanded node may have trials, and must then be kept: so they count against the budget.
        frontier, room = [ROOT], selection.max_nodes
        width = max(selection.max_nodes, _USUAL_NODES) // _NODES_PER_EXPANDED
        levels = min(max_depth, MAX_AUTO_DEPTH, room)
        for depth in range(levels):
            for drafter in drafters:
                if not drafter.reaches(draft.position_after(frontier[0])):
                    continue
                ready = [*filter(drafter.is_ready, frontier)]
                yield from drafter.expand(draft, ready, _CHILDREN)
                if drafter.costs is None or ready == frontier:
                    continue
                # The deeper the level, the fewer trees reach it to share the call.
                sharers = max(load.trees // (depth + 1), 1)
                costs = CostShare(drafter.costs, sharers, least_rows=drafter.least_rows)
                if asked := self._worth_asking(drafter, costs, draft, frontier, selection):
                    chances = {node: selection.chances[node] for node in asked}
                    stages = nodes_ahead(draft, drafter, drafters, chances, costs, levels)
                    ahead = [*islice(stages, room // _ROOM_PER_NODE_AHEAD)]
                    seconds += costs.seconds(len(asked) + len(ahead))
                    seconds += drafter.extra_calls(draft, asked[0]) * costs.seconds(1)
                    room -= len(ahead)
                    yield from drafter.score(draft, asked + ahead, _CHILDREN)
                    yield from drafter.expand(draft, [*filter(drafter.is_ready, asked)], _CHILDREN)
            level = self._children(draft, frontier, selection)
            frontier = selection.add_level(level)[: min(width, room)]
            room -= len(frontier)
            if not frontier:
                break
        keep = {ROOT, *(step for node in draft.trials for step in draft.tree.path_to(node))}
        others = [node for node in selection.worthwhile if node not in keep]
        keep.update(others[: selection.max_nodes + 1 - len(keep)])
        draft.seconds = seconds + CostShare(self._target, load.trees).seconds(len(keep))
        return keep

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        for node, written in zip(draft.tree.follow(tokens), tokens, strict=False):
            self._acceptance.record(draft, node, written)
        seconds, plain_seconds = draft.seconds, CostShare(self._target, load.trees).seconds(1)
        self._pace(load.trees).add(len(tokens), seconds / plain_seconds)
        for name in self._probe_seconds:  # less under load, where there is less to win
            self._probe_seconds[name] += _PROBE_BUDGET * seconds / load.trees

    def _worth_asking(
        self,
        model: Drafter,
        costs: CostShare,
        draft: Draft,
        frontier: Sequence[int],
        selection: "_Selection",
    ) -> list[int]:
        """The frontier's nodes that are worth a call of this model."""
        unscored = [node for node in frontier if not model.is_ready(node)]
        pending = model.pending_tokens(draft.tokens)
        catching_up = costs.whole.seconds(max(pending, 1)) - costs.whole.seconds(1)
        if selection.repays(model, self._acceptance.first_choices[model.name], costs):
            catching_up /= _CATCH_UP_STEPS
        catching_up += model.extra_calls(draft, unscored[0]) * costs.seconds(1)
        count = self._worth_expanding(
            model, costs, catching_up, draft, frontier, unscored, selection
        )
        if frontier[0] != ROOT:
            return unscored[:count]
        probe = costs.whole.seconds(pending + _PROBE_SURCHARGE)
        is_due = self._probe_seconds[model.name] >= probe
        if count or (is_due and selection.repays(model, _GOOD, costs)):
            count, self._probe_seconds[model.name] = 1, 0.0
        return unscored[:count]

    def _worth_expanding(
        self,
        model: Drafter,
        costs: CostShare,
        catching_up: float,
        draft: Draft,
        frontier: Sequence[int],
        unscored: Sequence[int],
        selection: "_Selection",
    ) -> int:
        """How many of the unscored nodes, likeliest first, repay this model's call."""
        first_choice = self._acceptance.first_choices[model.name]
        hoped = {node: list(self._children(draft, [node], selection).values()) for node in frontier}
        count, best, onward = 0, selection.profit(chain(*hoped.values())), 0.0
        for tried, node in enumerate(unscored, 1):
            # The model confirms or replaces the best child that the drafters before it found.
            chance, found = selection.chances[node], max(hoped[node], default=0.0)
            gain = (chance - found) * first_choice
            hoped[node] = [found + gain, gain * _SECOND_CHOICE]
            hoped[node] += [gain * first_choice**level for level in range(1, model.levels)]
            # Where rows are cheap enough to go deeper, a better child lifts the next levels too.
            onward += gain * _LEVELS_AHEAD * max(chance * first_choice - selection.row_cost(), 0)
            cost = selection.price * (costs.seconds(tried) + catching_up)
            profit = selection.profit(chain(*hoped.values())) + onward - cost
            if profit > best:
                count, best = tried, profit
        return count

    def _children(
        self, draft: Draft, parents: Sequence[int], selection: "_Selection"
    ) -> dict[int, float]:
        return {
            child: selection.chances[parent] * chance
            for parent in parents
            for child, chance in self._acceptance.chances(draft, parent).items()
        }

    def _selection(self, load: BatchLoad) -> "_Selection":
        # While prompts come in, time is worth what the larger batch that they make will do with it.
        trees = load.requests if load.prefill_rows else load.trees
        tokens_per_second = self._pace(trees).speed_up / CostShare(self._target, trees).seconds(1)
        target = CostShare(self._target, load.trees, load.prefill_rows)
        return _Selection(target, tokens_per_second, self.max_nodes(load))

    def _pace(self, trees: int) -> Pace:
        """Each doubling of the load has its own."""
        return self._paces[trees.bit_length()]


class _Selection:
    """One step's nodes that are worth a row of the target's pass, and their chances."""

    def __init__(self, target: CostShare, price: float, max_nodes: int) -> None:
        self.price = price
        self.max_nodes = max_nodes
        self.chances = {ROOT: 1.0}
        self._target = target
        self.worthwhile: list[int] = []  # a tree, since no child is as likely as its parent

    def add_level(self, level: dict[int, float]) -> list[int]:
        """Adds a level's nodes, and returns those that are worth a row, likeliest first."""
        self.chances |= level
        ranked = sorted([*self.worthwhile, *level], key=self.chances.__getitem__, reverse=True)
        self.worthwhile = ranked[: self._best([self.chances[node] for node in ranked])[0]]
        return [node for node in self.worthwhile if node in level]

    def profit(self, hoped: Iterable[float]) -> float:
        """The tokens less time of the best tree, if nodes with these chances were there too."""
        chances = [*(self.chances[node] for node in self.worthwhile), *hoped]
        return self._best(sorted(chances, reverse=True))[1]

    def repays(self, model: Drafter, first_choice: float, costs: CostShare) -> bool:
        """Whether a model that is right so often pays in every step, for its prefill too."""
        hoped = [first_choice**level for level in range(1, model.levels + 1)]
        return self.profit(hoped) - self.profit([]) > self.price * costs.seconds(2)

    def row_cost(self) -> float:
        """What a node of the level after next would cost, in tokens."""
        rows = len(self.worthwhile) + 2
        return self.price * (self._target.seconds(rows + 1) - self._target.seconds(rows))

    def _best(self, ranked: Sequence[float]) -> tuple[int, float]:
        """Where rows bring in more experts, the first cost the most, so a loss may be made up."""
        tokens, seconds = 0.0, self._target.seconds(1)
        best, marginal = (0, -self.price * seconds), inf
        for size, chance in enumerate(ranked[: self.max_nodes], 1):
            before, marginal = marginal, self._target.seconds(size + 1) - seconds
            if chance <= self.price * marginal and marginal >= before:
                break
            tokens, seconds = tokens + chance, seconds + marginal
            if tokens - self.price * seconds > best[1]:
                best = size, tokens - self.price * seconds
        return best
