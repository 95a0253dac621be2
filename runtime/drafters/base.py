"""What the decode loop and the tree's shape ask of a drafter, for one request."""

from collections.abc import Sequence

from specc.runtime.costs import PassCosts
from specc.runtime.draft import Draft, Guess
from specc.runtime.engines.contract import Scores


class Drafter:
    name: str
    costs: PassCosts | None = None  # None if asking it costs next to nothing

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        """Up to `children` guesses, best first, for each of `nodes`, which share one depth."""
        raise NotImplementedError

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> list[int]:
        """Adds its guesses to the draft, and returns their nodes."""
        guessed = zip(nodes, self.guess(draft, nodes, children), strict=True)
        return [child for node, guesses in guessed for child in draft.add(node, self.name, guesses)]

    def reaches(self, position: int) -> bool:
        """Whether it can guess the token at this position of the text."""
        return True

    def backlog(self, text: Sequence[int]) -> int:
        """How many tokens it must read before it can guess."""
        return 0

    def prefill(self, prompt: Sequence[int]) -> None:
        """A chance to read the prompt before the first step."""

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        """Hears how a step went: the nodes that `scores` has rows for, and the tokens written."""

    def close(self) -> None:
        """Frees what it holds."""
