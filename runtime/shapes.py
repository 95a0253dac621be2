"""What a drafter asks while it grows a tree, and the fixed answer: `--tree 2,2,1`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from specc.runtime.tree import TokenTree


@dataclass
class Draft:
    """Every node that a drafter has proposed in one step."""

    tree: TokenTree
    # For each node, its rank among its siblings and the drafter's probability of it.
    guesses: list[tuple[int, float]] = field(default_factory=lambda: [(0, 1.0)])


class TreeShape(Protocol):
    """Decides one step's tree, a level at a time."""

    def children(self, depth: int) -> int:
        """How many children to propose for each expanded node at this depth."""

    def expand(self, draft: Draft, newest: Sequence[int], depth: int) -> Sequence[int]:
        """Which of the newest nodes, at this depth, get children. None of them ends the draft."""

    def keep(self, draft: Draft) -> Collection[int]:
        """The nodes that the target will score."""

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """Hears which tokens the target wrote."""


@dataclass(frozen=True)
class Expansion:
    widths: Sequence[int]

    def children(self, depth: int) -> int:
        return self.widths[depth]

    def expand(self, draft: Draft, newest: Sequence[int], depth: int) -> Sequence[int]:
        return newest if depth < len(self.widths) else ()

    def keep(self, draft: Draft) -> Collection[int]:
        return range(len(draft.tree))

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        pass
