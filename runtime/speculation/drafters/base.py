"""What the decode loop and the tree's shape ask of a drafter, for one request."""

from collections.abc import Sequence

from specc.runtime.engines.base import Beam, Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import PassCosts
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import GROWN_CHILDREN
from specc.runtime.speculation.draft import Draft, Guess


class Drafter:
    name: str
    costs: PassCosts | None = None  # None if asking it costs next to nothing
    least_rows = 1  # of a call
    levels = 1  # of the tree, that a call gives it guesses for
    scores_ahead = False  # whether a node can share a call with its parent
    grows = False  # whether one call gives it a whole tree

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        """Adds up to `children` guesses under each of `nodes`, which share one depth.

        Returns their nodes.
        """
        raise NotImplementedError

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        """Runs these nodes, parents first, in one call, so that expanding them takes none."""
        yield from ()

    def grow(self, draft: Draft, beam: Beam) -> Task[None]:
        """Runs the root and the levels below it in one call. It makes no other in this step."""
        raise NotImplementedError

    def guesses_at(self, draft: Draft, node: int, least: float) -> list[Guess]:
        """Its first guess and any others of at least this chance, if it needs no call for them."""
        raise NotImplementedError

    def is_ready(self, node: int) -> bool:
        """Whether it can expand this node without a call."""
        return True

    def extra_calls(self, draft: Draft, node: int) -> int:
        """How many calls must come before the one that scores this node."""
        return 0

    def reaches(self, position: int) -> bool:
        """Whether it can guess the token at this position."""
        return True

    def pending_tokens(self, tokens: Sequence[int]) -> int:
        """How many tokens it must prefill before it can guess."""
        return 0

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        """The request starts, or resumes, with these tokens and that place in the cache."""

    def prefill(self, tokens: Sequence[int]) -> Task[None]:
        """A chance to prefill these first tokens ahead of the first step."""
        yield from ()

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        """Hears how a step went: the nodes that `scores` has rows for, and the tokens written."""

    def release(self) -> None:
        """Gives up its pages."""


class FreeDrafter(Drafter):
    """One that needs no engine."""

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        """Each node's guesses, best first."""
        raise NotImplementedError

    def guesses_at(self, draft: Draft, node: int, least: float) -> list[Guess]:
        (guesses,) = self.allowed_guesses(draft, [node], GROWN_CHILDREN)
        return [guess for guess in guesses if not guess.rank or guess.chance >= least]

    def allowed_guesses(
        self, draft: Draft, nodes: Sequence[int], children: int
    ) -> list[list[Guess]]:
        found = self.guess(draft, nodes, children)
        for node, guesses in zip(nodes, found, strict=True):
            if guesses and (mask := draft.draftable(node)) is not None:
                guesses[:] = [guess for guess in guesses if mask[guess.token]]
        return found

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        yield from ()
        guessed = zip(nodes, self.allowed_guesses(draft, nodes, children), strict=True)
        return [child for node, guesses in guessed for child in draft.add(node, self.name, guesses)]
