"""The interface of a drafter. Each request has its own, which its steps and its shape call."""

from collections.abc import Sequence

from specc.runtime.engines.scores import Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.costs import PassCosts
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.speculation.draft import Draft, Guess


class Drafter:
    name: str
    costs: PassCosts | None = None  # A free drafter has none, since asking it takes no pass.
    least_rows = 1  # A call of its model has at least this many rows.
    levels = 1  # One call gives guesses for this many levels of the tree.
    scores_ahead = False  # Whether a node can be scored in the same call as its parent.
    prefill_seconds = 0.0  # The time that it has taken to read the prompt.
    unseen: Sequence[range] = ()  # A draft model goes without these places, where images lie.

    def expand(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[list[int]]:
        """Adds up to `children` guesses under each node of one level, and returns their nodes."""
        raise NotImplementedError

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        """Runs these nodes in one call, parents first, so that expanding them needs no call."""
        yield from ()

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
        """Called when the request starts or resumes, with its sequence in the target's cache."""

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        """Ends a step that wrote `tokens`. `scores` has the target's row for each scored node."""

    def release(self) -> None:
        """Frees the drafter's KV cache pages, when the request ends or is preempted."""


class FreeDrafter(Drafter):
    """A drafter that runs no model, so that asking it costs next to nothing."""

    def guess(self, draft: Draft, nodes: Sequence[int], children: int) -> list[list[Guess]]:
        """Returns up to `children` guesses after each node, best first."""
        raise NotImplementedError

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
