"""`--tree auto` where a GPU grows the drafters' trees: the host only picks their best nodes.

As in `auto.py`, a node is worth its chance, and time is priced in tokens. But a GPU's pass is so
short that the host's own time counts too, so this does as little as it can for each node.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count

from specc.runtime.engines.base import Beam, Level
from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import CostShare, PassCosts
from specc.runtime.limits import GROWN_CHILDREN, MAX_AUTO_DEPTH, MAX_GROWN_NODES
from specc.runtime.speculation.draft import Draft, Guess
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.shapes.acceptance import Calibration, FirstChoices
from specc.runtime.speculation.shapes.base import BatchLoad, Pace
from specc.runtime.speculation.tree import ROOT

# The host's seconds for one request's step, for a tree that it has grown, and for a node.
_STEP_SECONDS, _TREE_SECONDS, _NODE_SECONDS = 1e-4, 1.5e-4, 3e-5
_MAX_LEVELS = 8
_WIDE_TREES = 8  # with more in a batch, each is a chain
_LATER_CHOICES = 0.3  # how often one of them is right where the first is wrong
_LEAST_CHANCE = 0.07  # where passes are quick, rarer nodes are not worth a slow host's time
_SLOW_HOST = 4  # times the seconds above
_SURE = 0.6  # as after a match of five tokens
_WORTH_ASKING = 0.3  # a free drafter's guess is seldom likelier than this
_PROBE_STEPS = 64  # between two tries of a drafter that does not pay
_GOOD = 0.85  # a first choice's chance; where even that would not pay, nothing is probed

# Guesses are alike if they share a drafter, being its first or not, and a band of chance. For a
# free drafter, it also matters whether a model's first guess is the same, or None without one.
_Offer = tuple[str, Guess, Hashable]


class BeamShape:
    def __init__(self, target: PassCosts, models: Iterable[str], tree_nodes: int) -> None:
        self._target = target
        self._tree_nodes = tree_nodes
        self._idle_steps = dict.fromkeys(models, 0)
        self._first_choices = FirstChoices()
        self._calibration = Calibration()
        self._paces: dict[int, Pace] = defaultdict(Pace)  # for each doubling of the load

    def max_nodes(self, load: BatchLoad) -> int:
        return min(MAX_GROWN_NODES, self._tree_nodes // load.trees, load.max_nodes)

    def wants(self, drafter: Drafter, load: BatchLoad) -> bool:
        if not drafter.costs:
            return True
        later = BatchLoad(load.requests, 0, load.requests)
        return self._beam(drafter, self._first_choices[drafter.name], later) is not None

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        models, seconds, room = [], _STEP_SECONDS, self.max_nodes(load) if max_depth else 0
        for model in (drafter for drafter in drafters if drafter.costs and room):
            if model.reaches(len(draft.tokens)) and (beam := self._plan(model, load)) is not None:
                assert model.costs
                costs = CostShare(model.costs, load.trees)
                seconds += _TREE_SECONDS + sum(costs.seconds(n) for _, n in ((1, 1), *beam))
                yield from model.grow(draft, beam)
                models.append(model)
        floor = min(_SLOW_HOST * _NODE_SECONDS * self._price(load), _LEAST_CHANCE)
        least = max(self._node_cost(load), floor)
        if room and least < _GOOD:
            free = [drafter for drafter in drafters if not drafter.costs]
            self._pick(draft, models, free, room, min(max_depth, MAX_AUTO_DEPTH), least)
        rows = len(draft.tree)
        seconds += (rows - 1) * _NODE_SECONDS
        draft.seconds = seconds + CostShare(self._target, load.trees).seconds(rows)
        return range(rows)

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        for node, written in zip(draft.tree.follow(tokens), tokens, strict=False):
            for name, guess, kind in draft.offers.get(node, ()):
                self._calibration.record(kind, guess.chance, guess.token == written)
                if not guess.rank:
                    self._first_choices.record(name, guess.token == written)
        self._paces[load.trees.bit_length()].add(len(tokens), draft.seconds / self._plain(load))

    def _pick(
        self,
        draft: Draft,
        models: Sequence[Drafter],
        free: Sequence[Drafter],
        room: int,
        levels: int,
        least: float,
    ) -> None:
        """Adds the likeliest node that is left, until none is worth its row."""
        tree, factor, order = draft.tree, self._calibration.factor, count()
        waiting: list[tuple[float, int, int, int]] = []
        node, reach = ROOT, 1.0
        while True:
            if tree.depths[node] < levels and reach * _GOOD > least:
                draft.offers[node] = _offers(draft, node, models, free, least / reach)
                for _, guess, kind in draft.offers[node]:
                    if (chance := reach * min(guess.chance * factor(kind), 0.99)) > least:
                        heappush(waiting, (-chance, next(order), node, guess.token))
            while waiting and waiting[0][3] in tree.children[waiting[0][2]]:
                heappop(waiting)
            if not waiting or len(tree) > room:
                return
            negated, _, parent, token = heappop(waiting)
            node, reach = tree.add(parent, token), -negated
            for name, guess, _ in draft.offers[parent]:
                if guess.token == token:
                    draft.guesses[node][name] = guess

    def _plan(self, model: Drafter, load: BatchLoad) -> Beam | None:
        beam = self._beam(model, self._first_choices[model.name], load)
        self._idle_steps[model.name] += 1
        if beam is None and self._idle_steps[model.name] > _PROBE_STEPS * load.trees:
            beam = None if self._beam(model, _GOOD, load) is None else ()
        if beam is not None:
            self._idle_steps[model.name] = 0
        return beam

    def _beam(self, model: Drafter, first_choice: float, load: BatchLoad) -> Beam | None:
        """The levels that pay, if any do. A GPU cannot stop early where the drafter is unsure."""
        assert model.costs
        width, price = GROWN_CHILDREN if load.trees <= _WIDE_TREES else 1, self._price(load)
        chance = first_choice + (1 - first_choice) * (_LATER_CHOICES if width > 1 else 0)
        cost = price * CostShare(model.costs, load.trees).seconds(width) + self._node_cost(load)
        most = min(_MAX_LEVELS, self.max_nodes(load))
        gains = [gain for depth in range(most) if (gain := chance ** (depth + 1) - cost) > 0]
        if first_choice < 2 * _LEAST_CHANCE or sum(gains) <= price * _TREE_SECONDS:
            return None
        return (Level(GROWN_CHILDREN, width),) * (len(gains) - 1)

    def _node_cost(self, load: BatchLoad) -> float:
        """In tokens, in a tree of a few nodes."""
        target = CostShare(self._target, load.trees, load.prefill_rows)
        return self._price(load) * (_NODE_SECONDS + target.seconds(5) - target.seconds(4))

    def _price(self, load: BatchLoad) -> float:
        return self._paces[load.trees.bit_length()].speed_up / self._plain(load)

    def _plain(self, load: BatchLoad) -> float:
        return _STEP_SECONDS + CostShare(self._target, load.trees).seconds(1)


def _offers(
    draft: Draft, node: int, models: Sequence[Drafter], free: Sequence[Drafter], least: float
) -> list[_Offer]:
    """Where a model has guesses, a free drafter goes on only from a guess that it was sure of."""
    offers: list[_Offer] = []
    fainter = least / 2  # a guess's chance may yet be corrected upwards
    for model in models:
        for guess in model.guesses_at(draft, node, fainter):
            offers.append((model.name, guess, (model.name, not guess.rank, guess.band, None)))
    first = offers[0][1].token if offers else None
    for drafter in free:
        own = draft.guesses[node].get(drafter.name)
        if (
            node == ROOT
            or (own and own.chance > _SURE)
            or (first is None and least < _WORTH_ASKING)
        ):
            for guess in drafter.guesses_at(draft, node, fainter):
                agrees = None if first is None else guess.token == first
                kind = drafter.name, not guess.rank, guess.band, agrees
                offers.append((drafter.name, guess, kind))
    if node == ROOT:
        draft.asked[ROOT] += [drafter.name for drafter in (*models, *free)]
    return offers
