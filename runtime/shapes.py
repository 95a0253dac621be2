"""How a step's tree is grown, and the fixed way to do it: `--tree 2,2,1`."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Protocol

from specc.runtime.draft import Draft
from specc.runtime.drafters.base import Drafter
from specc.runtime.tree import ROOT


class TreeShape(Protocol):
    def wants(self, drafter: Drafter) -> bool:
        """Whether it expects to ask this drafter soon, so that reading the prompt pays."""

    def grow(self, draft: Draft, drafters: Sequence[Drafter], max_depth: int) -> Container[int]:
        """Has the drafters fill the draft, and returns the nodes that the target should score.

        A node that has trials must be among them: leaving it out because of what was drawn there
        would bias the sample.
        """

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Hears which tokens the target wrote."""


@dataclass(frozen=True)
class Expansion:
    """Each drafter grows the whole shape, and equal prefixes become one node."""

    widths: Sequence[int]

    def wants(self, drafter: Drafter) -> bool:
        return True

    def grow(self, draft: Draft, drafters: Sequence[Drafter], max_depth: int) -> Container[int]:
        for drafter in drafters:
            nodes = [ROOT]
            for width in self.widths[:max_depth]:
                if not nodes or not drafter.reaches(draft.position_after(nodes[0])):
                    break
                nodes = drafter.expand(draft, nodes, width)
        return range(len(draft.tree))

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        pass
