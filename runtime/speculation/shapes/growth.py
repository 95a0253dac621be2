"""Grows the tree of `auto` on the host, one level at a time, and weighs each draft model's call."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice

from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import CostShare
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter, FreeDrafter
from specc.runtime.speculation.shapes.acceptance import Acceptance
from specc.runtime.speculation.shapes.budget import GOOD_CHANCE, USUAL_NODES, Budget
from specc.runtime.speculation.tree import ROOT

_CHILDREN = 4  # The number is fixed, because it must be settled before any child is drawn.
_NODES_PER_EXPANDED = 10  # A level expands at most one node for this many in the budget.
_SECOND_CHOICE = 0.2  # A second guess is expected to have this share of the first one's chance.
_LEVELS_AHEAD = 2  # A better child is expected to lift this many levels below it.
_PROBE_ROWS = 16  # A probe is charged these extra rows, so that even cheap ones stay rare.
_CATCH_UP_STEPS = 64  # Up to this many steps share a late prefill, if they will all ask the model.
_STAGED_GUESSES = 2  # Each free drafter makes this many guesses after a staged node.
_ROOM_PER_STAGED = 4  # Staged nodes fill the draft model's cache, so few of the budget may be such.
_LEAST_STAGED_CHANCE = 0.15  # A less likely node costs more than it saves, even in an idle pass.


class Growth:
    """Grows one step's tree within its budget. All that outlasts the step belongs to `auto`."""

    _chances: dict[int, float]  # The chance that each node's whole path is accepted.
    # The nodes that are worth a row. They form a tree, since no child is as likely as its parent.
    _worthwhile: Sequence[int] = ()
    _room: int  # An expanded node may have trials, and must then be kept, so each one uses up room.

    def __init__(
        self, budget: Budget, acceptance: Acceptance, probe_seconds: dict[str, float]
    ) -> None:
        self.budget, self.acceptance = budget, acceptance
        self._probe_seconds = probe_seconds  # The time saved up for trying each model again.

    def grow(self, draft: Draft, drafters: Sequence[Drafter], levels: int) -> Task[Collection[int]]:
        """Returns the nodes to score, and adds the draft models' time to `draft.seconds`."""
        self._chances, max_nodes = {ROOT: 1.0}, self.budget.max_nodes
        frontier, self._room = [ROOT], max_nodes
        width = max(max_nodes, USUAL_NODES) // _NODES_PER_EXPANDED
        for _ in range(levels):
            for drafter in drafters:
                if drafter.reaches(draft.position_after(frontier[0])):
                    ready = [*filter(drafter.is_ready, frontier)]
                    yield from drafter.expand(draft, ready, _CHILDREN)
                    if drafter.costs and ready != frontier:
                        yield from self._call(drafter, draft, frontier, drafters, levels)
            frontier = self._add_level(self._children(draft, frontier))[: min(width, self._room)]
            self._room -= len(frontier)
            if not frontier:
                break
        keep = {ROOT, *(step for node in draft.trials for step in draft.tree.path_to(node))}
        others = [node for node in self._worthwhile if node not in keep]
        return keep.union(others[: max_nodes + 1 - len(keep)])

    def _repays(self, model: Drafter, first_choice: float, costs: CostShare) -> bool:
        """Whether a model whose first guess is right this often is worth a call in every step."""
        hoped = [first_choice**level for level in range(1, model.levels + 1)]
        return self._profit(hoped) - self._profit([]) > self.budget.price * costs.seconds(2)

    def _call(
        self,
        model: Drafter,
        draft: Draft,
        frontier: Sequence[int],
        drafters: Sequence[Drafter],
        levels: int,
    ) -> Task[None]:
        """Has a draft model score and expand those nodes of the frontier that repay a call."""
        costs = self.budget.share_of(model, draft.tree.depths[frontier[0]])
        if asked := self._worth_asking(model, costs, draft, frontier):
            stages = self._staged(model, costs, draft, asked, drafters, levels)
            staged = [*islice(stages, self._room // _ROOM_PER_STAGED)]
            draft.seconds += costs.seconds(len(asked) + len(staged))
            draft.seconds += model.extra_calls(draft, asked[0]) * costs.seconds(1)
            self._room -= len(staged)
            yield from model.score(draft, asked + staged, _CHILDREN)
            yield from model.expand(draft, [*filter(model.is_ready, asked)], _CHILDREN)

    def _worth_asking(
        self, model: Drafter, costs: CostShare, draft: Draft, frontier: Sequence[int]
    ) -> list[int]:
        """The frontier's nodes that repay a call of this model, likeliest first."""
        first_choice = self.acceptance.first_choices[model.name]
        unscored = [node for node in frontier if not model.is_ready(node)]
        pending = model.pending_tokens(draft.tokens)
        catching_up = costs.whole.seconds(max(pending, 1)) - costs.whole.seconds(1)
        if self._repays(model, first_choice, costs):
            catching_up /= min(max(self.budget.steps_left, 1), _CATCH_UP_STEPS)
        catching_up += model.extra_calls(draft, unscored[0]) * costs.seconds(1)

        hoped = {node: list(self._children(draft, [node]).values()) for node in frontier}
        count, best, onward = 0, self._profit(chain(*hoped.values())), 0.0
        deeper_row = self.budget.row_cost(len(self._worthwhile) + 2)
        for tried, node in enumerate(unscored, 1):
            # The model confirms or replaces the best child that the drafters before it found.
            chance, found = self._chances[node], max(hoped[node], default=0.0)
            gain = (chance - found) * first_choice
            hoped[node] = [found + gain, gain * _SECOND_CHOICE]
            hoped[node] += [gain * first_choice**level for level in range(1, model.levels)]
            # Where rows are cheap enough to go deeper, a better child lifts the next levels too.
            onward += gain * _LEVELS_AHEAD * max(chance * first_choice - deeper_row, 0)
            cost = self.budget.price * (costs.seconds(tried) + catching_up)
            if (profit := self._profit(chain(*hoped.values())) + onward - cost) > best:
                count, best = tried, profit
        if frontier[0] == ROOT:
            count = self._asks(model, count > 0, costs.whole.seconds(pending + _PROBE_ROWS))
        return unscored[:count]

    def _asks(self, model: Drafter, pays: bool, probe_seconds: float) -> bool:
        """A model that does not pay is still probed at times, if a good one in its place would."""
        is_due = self._probe_seconds[model.name] >= probe_seconds
        if pays or (is_due and self._repays(model, GOOD_CHANCE, self.budget.share_of(model))):
            self._probe_seconds[model.name] = 0.0
            return True
        return False

    def _staged(
        self,
        model: Drafter,
        costs: CostShare,
        draft: Draft,
        asked: Sequence[int],
        drafters: Sequence[Drafter],
        levels: int,
    ) -> Iterator[int]:
        """The free drafters' likely guesses below `asked`, for the model to score in the same call.

        Where it agrees with one, the next level needs no call (staged speculation, Spector and Ré,
        2023). They join the tree as nobody's guess, so the target scores only those proposed later.
        """
        free = [drafter for drafter in drafters if isinstance(drafter, FreeDrafter)]
        level, rows = {node: self._chances[node] for node in asked}, len(asked)
        for depth in range(draft.tree.depths[asked[0]] + 1, levels):
            if not (model.scores_ahead and level and model.reaches(len(draft.tokens) + depth)):
                return
            row_cost = (costs.seconds(rows + 1) - costs.seconds(rows)) / costs.seconds(1)
            least, below = max(row_cost, _LEAST_STAGED_CHANCE), dict[int, float]()
            for drafter in free:
                found = drafter.allowed_guesses(draft, [*level], _STAGED_GUESSES)
                for node, guesses in zip(level, found, strict=True):
                    for guess in guesses:
                        if (chance := level[node] * guess.chance) > least:
                            child = draft.tree.add(node, guess.token)
                            below[child] = max(chance, below.get(child, 0))
            yield from below
            level, rows = below, rows + len(below)

    def _children(self, draft: Draft, parents: Sequence[int]) -> dict[int, float]:
        return {
            child: self._chances[parent] * chance
            for parent in parents
            for child, chance in self.acceptance.chances(draft, parent).items()
        }

    def _add_level(self, level: dict[int, float]) -> list[int]:
        """Adds a level's nodes, and returns those that are worth a row, likeliest first."""
        self._chances |= level
        ranked = sorted([*self._worthwhile, *level], key=self._chances.__getitem__, reverse=True)
        size, _ = self.budget.best([self._chances[node] for node in ranked])
        self._worthwhile = ranked[:size]
        return [node for node in self._worthwhile if node in level]

    def _profit(self, hoped: Iterable[float]) -> float:
        """The tokens less time of the best tree, if nodes with these chances were there too."""
        chances = [*(self._chances[node] for node in self._worthwhile), *hoped]
        return self.budget.best(sorted(chances, reverse=True))[1]
