"""`--tree auto`: keeps the nodes, levels and drafters that are worth their time on this machine.

A node is worth its chance of being accepted, in tokens. Time is priced in tokens too, at the rate
that decoding has lately achieved, so the tree with the most tokens less time is the fastest. A
batch shares one budget: each node pays what one more row costs in a pass of the batch's recent
size, so the rows go to the likeliest nodes of any request.

This module sets each step's budget and learns from the result. A `Growth` spends the budget.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence

from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import CostShare, PassCosts
from specc.runtime.limits import MAX_AUTO_DEPTH
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.shapes.acceptance import Acceptance
from specc.runtime.speculation.shapes.base import BatchLoad
from specc.runtime.speculation.shapes.budget import PROBE_SHARE, USUAL_NODES, Budget
from specc.runtime.speculation.shapes.growth import Growth
from specc.runtime.speculation.tree import ROOT

_LEAST_NODES = 4  # A request's share of `USUAL_NODES` is never smaller.
_ROWS_RATE = 0.3  # A step moves the usual size of a tree this far towards its own.
_MEMORY = 0.98  # Each step multiplies the weight of the earlier ones by this.


class AutoShape:
    def __init__(self, target: PassCosts, models: Iterable[str], tree_nodes: int) -> None:
        self._target = target
        self._tree_nodes = tree_nodes
        self._probe_seconds = dict.fromkeys(models, 0.0)
        self._acceptance = Acceptance(self._probe_seconds.keys())
        # Recent tokens and their time, for each doubling of the load. The time is counted in plain
        # decode steps, so that it stays true when the machine slows down.
        self._paces: dict[int, tuple[float, float]] = defaultdict(lambda: (6.0, 4.0))
        # The rows of a recent tree, for each doubling of the load.
        self._usual_rows: dict[int, float] = {}

    def max_nodes(self, load: BatchLoad) -> int:
        """Pages are reserved for all of them, so the limit grows only while rows are cheap."""
        nodes = max(USUAL_NODES // load.requests, _LEAST_NODES)
        most = min(self._tree_nodes // load.trees, load.max_nodes)
        if nodes < most:
            seconds = self._share(load.requests).seconds
            longest = 3 * seconds(1)
            while nodes < most and seconds(nodes) < longest:
                nodes *= 2
        return min(nodes, most)

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        growth = self._begin(load, max_depth)
        kept: Collection[int] = (ROOT,)
        if growth.budget.has_room:
            levels = min(max_depth, MAX_AUTO_DEPTH, growth.budget.max_nodes)
            kept = yield from growth.grow(draft, drafters, levels)
        draft.rows = len(kept)
        draft.seconds += self._share_in_batch(load._replace(prefill_rows=0)).seconds(len(kept))
        return kept

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        for node, written in zip(draft.tree.follow(tokens), tokens, strict=False):
            self._acceptance.record(draft, node, written)
        doubling = load.trees.bit_length()
        past_tokens, past_steps = self._paces[doubling]
        self._paces[doubling] = (
            past_tokens * _MEMORY + len(tokens),
            past_steps * _MEMORY + draft.seconds / self._share(load.trees).seconds(1),
        )
        usual = self._usual_rows.get(doubling, draft.rows)
        self._usual_rows[doubling] = usual + (draft.rows - usual) * _ROWS_RATE / load.trees
        for name in self._probe_seconds:  # Under load there is less to win, so less is saved up.
            self._probe_seconds[name] += PROBE_SHARE * draft.seconds / load.trees

    def _begin(self, load: BatchLoad, tokens_left: int) -> Growth:
        # While prompts come in, time is worth what the larger batch that they make will do with it.
        trees = load.requests if load.prefill_rows else load.trees
        tokens, steps = self._paces[trees.bit_length()]
        price = tokens / steps / self._share(trees).seconds(1)
        budget = Budget(
            self._share_in_batch(load), price, self.max_nodes(load), tokens_left * steps / tokens
        )
        return Growth(budget, self._acceptance, self._probe_seconds)

    def _share_in_batch(self, load: BatchLoad) -> CostShare:
        usual = self._usual_rows.get(load.trees.bit_length(), 0) if load.trees > 1 else 0
        return self._share(load.trees, load.prefill_rows, usual)

    def _share(self, trees: int, prefill_rows: int = 0, usual_rows: float = 0) -> CostShare:
        return CostShare(self._target, trees, prefill_rows, 1, usual_rows)
