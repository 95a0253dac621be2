"""How a step's tree is grown, and the fixed way to do it: `--tree 2,2,1`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from specc.runtime.execution.batching import Task
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.tree import ROOT


class BatchLoad(NamedTuple):
    """What shares a step."""

    trees: int
    prefill_rows: int
    requests: int  # running or waiting: the trees that later steps are likely to hold


class TreeShape(Protocol):
    def max_nodes(self, load: BatchLoad) -> int:
        """The most that `grow` keeps, besides the root."""

    def wants(self, drafter: Drafter, load: BatchLoad) -> bool:
        """Whether it expects to ask this drafter soon, so that its prefill pays."""

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        """Has the drafters fill the draft, and returns the nodes that the target should score.

        A node that has trials must be among them: leaving it out because of what was drawn there
        would bias the sample.
        """

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        """Hears which tokens the target wrote."""


@dataclass(frozen=True)
class Expansion:
    """Each drafter grows the whole shape, and equal prefixes become one node."""

    widths: Sequence[int]
    nodes: int  # of all the drafters

    def max_nodes(self, load: BatchLoad) -> int:
        return self.nodes

    def wants(self, drafter: Drafter, load: BatchLoad) -> bool:
        return True

    def grow(
        self, draft: Draft, drafters: Sequence[Drafter], max_depth: int, load: BatchLoad
    ) -> Task[Container[int]]:
        frontiers = {drafter: [ROOT] for drafter in drafters}
        for width in self.widths[:max_depth]:
            for drafter, nodes in frontiers.items():
                if nodes and drafter.reaches(draft.position_after(nodes[0])):
                    frontiers[drafter] = yield from drafter.expand(draft, nodes, width)
        return range(len(draft.tree))

    def learn(self, draft: Draft, tokens: Sequence[int], load: BatchLoad) -> None:
        pass
