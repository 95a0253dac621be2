"""The interface that grows a step's tree, and the fixed shape that `--tree 2,2,1` asks for."""

from bisect import bisect_right
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Protocol

from specc.runtime.execution.batching import Task
from specc.runtime.limits import MAX_TREE_NODES
from specc.runtime.options import tree_nodes
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.tree import ROOT


class BatchLoad(NamedTuple):
    """The trees and prefill rows that share a step, and the limits on one request's tree."""

    trees: int
    prefill_rows: int
    requests: int  # These run or wait, so later steps are likely to hold this many trees.
    max_nodes: int = MAX_TREE_NODES
    max_levels: int = MAX_TREE_NODES  # This binds only a fixed tree, since `auto` prices levels.


class TreeShape(Protocol):
    def max_nodes(self, load: BatchLoad) -> int:
        """The most nodes that `grow` keeps, not counting the root."""

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        """Has the drafters fill the draft, and returns the nodes that the target should score.

        A node that has trials must be among them: leaving it out because of what was drawn there
        would bias the sample.
        """

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        """Learns from the tokens that the target wrote in this step."""


@dataclass(frozen=True)
class Expansion:
    """Each drafter grows the whole shape, and equal prefixes become one node."""

    widths: Sequence[int]
    drafters: int

    def max_nodes(self, load: BatchLoad) -> int:
        return self.drafters * tree_nodes(self.widths_in(load))

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        frontiers = {drafter: [ROOT] for drafter in drafters}
        for width in self.widths_in(load)[:max_depth]:
            for drafter, nodes in frontiers.items():
                if nodes and drafter.reaches(draft.position_after(nodes[0])):
                    frontiers[drafter] = yield from drafter.expand(draft, nodes, width)
        return range(len(draft.tree))

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        pass

    def widths_in(self, load: BatchLoad) -> Sequence[int]:
        """The widths of as many levels as fit the load. If none does, the first is narrowed."""
        widths, room = self.widths[: load.max_levels], load.max_nodes // max(self.drafters, 1)
        levels = bisect_right([*accumulate(accumulate(widths, mul))], room)
        return widths[:levels] if levels or not (widths and room) else [room]
