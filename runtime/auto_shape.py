"""`--tree auto`: keeps the nodes, levels and drafters that are worth their time on this machine.

A node is worth its chance of being accepted, in tokens. Time is priced in tokens too, at the rate
that decoding has lately achieved. The tree with the most tokens less time is the fastest.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import chain

from specc.runtime.acceptance import Acceptance
from specc.runtime.costs import PassCosts
from specc.runtime.draft import Draft
from specc.runtime.drafters.base import Drafter
from specc.runtime.tree import ROOT

MAX_NODES = 63
MAX_DEPTH = 20
_CHILDREN = 4  # fixed, so that it is settled before any child is drawn
_MAX_EXPANDED = 6  # nodes of one level
_SECOND_CHOICE = 0.2  # of the first choice's chance
_LEVELS_AHEAD = 2  # how far a better child is expected to carry
_MEMORY = 0.98  # the weight of the past, a step
_PROBE_BUDGET = 0.03  # the share of time spent on finding out whether a dropped drafter now pays
_PROBE_SURCHARGE = 16  # rows; it makes probes rare where they would be cheap


class AutoShape:
    def __init__(self, target: PassCosts, models: Iterable[str]) -> None:
        self._target = target
        self._probe_seconds = dict.fromkeys(models, 0.0)
        self._acceptance = Acceptance(self._probe_seconds.keys())
        # Recent tokens, and their time in units of a one-row pass, which outlasts changes of load.
        self._tokens, self._passes = 6.0, 4.0

    def wants(self, drafter: Drafter) -> bool:
        if drafter.costs is None:
            return True
        return self._acceptance.first_choice(drafter.name) > self._price() * drafter.costs.seconds(
            1
        )

    def grow(self, draft: Draft, drafters: Sequence[Drafter], max_depth: int) -> Container[int]:
        ledger = _Ledger(self._target, self._price())
        seconds = 0.0
        frontier = [ROOT]
        for _ in range(min(max_depth, MAX_DEPTH)):
            for drafter in drafters:
                if drafter.reaches(draft.position_after(frontier[0])):
                    seconds += self._consult(drafter, draft, frontier, ledger)
            level = self._children(draft, frontier, ledger)
            frontier = ledger.enter(level)[:_MAX_EXPANDED]
            if not frontier:
                break
        drawn_at = {step for node in draft.trials for step in draft.tree.path_to(node)}
        keep = {ROOT, *ledger.worthwhile(), *drawn_at}
        self._spend(seconds + self._target.seconds(len(keep)))
        return keep

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        for node, written in zip(draft.tree.follow(tokens), tokens, strict=False):
            self._acceptance.record(draft, node, written)
        self._tokens = self._tokens * _MEMORY + len(tokens)

    def _consult(
        self, drafter: Drafter, draft: Draft, frontier: Sequence[int], ledger: "_Ledger"
    ) -> float:
        """Has the drafter expand the nodes where that pays. Returns the seconds that it costs."""
        if drafter.costs is None:
            drafter.expand(draft, frontier, _CHILDREN)
            return 0.0
        count = self._worth_expanding(drafter.name, drafter.costs, draft, frontier, ledger)
        if frontier[0] == ROOT:
            probe = drafter.costs.seconds(drafter.backlog(draft.text) + _PROBE_SURCHARGE)
            if count or self._probe_seconds[drafter.name] >= probe:
                count, self._probe_seconds[drafter.name] = 1, 0.0
        if not count:
            return 0.0
        drafter.expand(draft, frontier[:count], _CHILDREN)
        return drafter.costs.seconds(count)

    def _worth_expanding(
        self, name: str, costs: PassCosts, draft: Draft, frontier: Sequence[int], ledger: "_Ledger"
    ) -> int:
        """How many of the frontier's nodes, likeliest first, repay this model's call."""
        first_choice = self._acceptance.first_choice(name)
        hoped = {node: list(self._children(draft, [node], ledger).values()) for node in frontier}
        count, best, onward = 0, ledger.profit(chain(*hoped.values())), 0.0
        for tried, node in enumerate(frontier, 1):
            # The model confirms or replaces the best child that the drafters before it found.
            chance, found = ledger.chances[node], max(hoped[node], default=0.0)
            gain = (chance - found) * first_choice
            hoped[node] = [found + gain, gain * _SECOND_CHOICE]
            # Where rows are cheap enough to go deeper, a better child lifts the next levels too.
            onward += gain * _LEVELS_AHEAD * max(chance * first_choice - ledger.row_cost(), 0)
            cost = ledger.price * costs.seconds(tried)
            profit = ledger.profit(chain(*hoped.values())) + onward - cost
            if profit > best:
                count, best = tried, profit
        return count

    def _children(
        self, draft: Draft, parents: Sequence[int], ledger: "_Ledger"
    ) -> dict[int, float]:
        return {
            child: ledger.chances[parent] * chance
            for parent in parents
            for child, chance in self._acceptance.chances(draft, parent).items()
        }

    def _price(self) -> float:
        """Tokens a second."""
        return self._tokens / self._passes / self._target.seconds(1)

    def _spend(self, seconds: float) -> None:
        self._passes = self._passes * _MEMORY + seconds / self._target.seconds(1)
        for name in self._probe_seconds:
            self._probe_seconds[name] += _PROBE_BUDGET * seconds


class _Ledger:
    """One step's nodes that are worth a row of the target's pass, and their chances."""

    def __init__(self, target: PassCosts, price: float) -> None:
        self.price = price
        self.chances = {ROOT: 1.0}
        self._target = target
        self._worthwhile: list[int] = []

    def worthwhile(self) -> Sequence[int]:
        """A child is never as likely as its parent, so these form a tree under the root."""
        return self._worthwhile

    def enter(self, level: dict[int, float]) -> list[int]:
        """Adds a level's nodes, and returns those that are worth a row, likeliest first."""
        self.chances |= level
        ranked = sorted([*self._worthwhile, *level], key=self.chances.__getitem__, reverse=True)
        self._worthwhile = ranked[: self._best([self.chances[node] for node in ranked])[0]]
        return [node for node in self._worthwhile if node in level]

    def profit(self, hoped: Iterable[float]) -> float:
        """The tokens less time of the best tree, if nodes with these chances were there too."""
        chances = [*(self.chances[node] for node in self._worthwhile), *hoped]
        return self._best(sorted(chances, reverse=True))[1]

    def row_cost(self) -> float:
        """What a node of the level after next would cost, in tokens."""
        rows = len(self._worthwhile) + 2
        return self.price * (self._target.seconds(rows + 1) - self._target.seconds(rows))

    def _best(self, ranked: Sequence[float]) -> tuple[int, float]:
        size, tokens, cost = 0, 0.0, self.price * self._target.seconds(1)
        for chance in ranked[:MAX_NODES]:
            next_cost = self.price * self._target.seconds(size + 2)
            if chance <= next_cost - cost:
                break
            size, tokens, cost = size + 1, tokens + chance, next_cost
        return size, tokens - cost
