"""A draft is one step's token tree, with the drafters and guesses that proposed each node."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from specc.runtime.engines.scores import Indices
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.sampling import Probabilities
from specc.runtime.speculation.tree import TokenTree
from specc.runtime.text.grammar.matcher import Mask


class Trial(NamedTuple):
    """A drawn token, with the very distribution that it was drawn from."""

    support: Indices
    probabilities: Probabilities
    drawn: int  # The token's index in both arrays.


class Guess(NamedTuple):
    token: int
    rank: int  # Its place among this drafter's guesses for the same parent, from 0.
    probability: float  # The probability that the drafter itself gave it.
    chance: float  # An uncalibrated estimate of the chance that the target accepts it.
    trial: Trial | None = None


class Draft:
    def __init__(self, tokens: Sequence[int], guide: Guide | None = None) -> None:
        self._guide = guide
        self.tokens = tokens  # The prompt and the answer so far. The last token is the root's.
        self.tree = TokenTree(tokens[-1])
        # For each node: the guesses that proposed it, and the drafters that were asked below it.
        self.guesses: dict[int, dict[str, Guess]] = defaultdict(dict)
        self.asked: dict[int, list[str]] = defaultdict(list)
        # Each parent's trials, in the order drawn. Two trials may share a child, or have none.
        self.trials: dict[int, list[Trial]] = {}
        self.rows = 1  # How many of its nodes `auto` has kept, with the root.
        self.seconds = 0.0  # The time that `auto` expects this step's drafting and scoring to take.

    def add(self, parent: int, drafter: str, guesses: Sequence[Guess]) -> list[int]:
        """Merges one drafter's children of `parent` into the tree, and returns their nodes."""
        self.asked[parent].append(drafter)
        nodes = []
        for guess in guesses:
            nodes.append(node := self.tree.add(parent, guess.token))
            self.guesses[node][drafter] = guess
            if guess.trial is not None:
                self.trials.setdefault(parent, []).append(guess.trial)
        return nodes

    def tokens_at(self, node: int) -> list[int]:
        return [*self.tokens, *self.tokens_below_root(node)]

    def tokens_below_root(self, node: int) -> tuple[int, ...]:
        return tuple(self.tree.tokens[step] for step in self.tree.path_to(node)[1:])

    def allowed(self, node: int) -> Mask | None:
        """The tokens that the target may write after a node, or None for all."""
        return self._guide.for_target(self.tokens_below_root(node)) if self._guide else None

    def draftable(self, node: int) -> Mask | None:
        """The tokens that a node's children may hold, or None for all."""
        return self._guide.for_drafters(self.tokens_below_root(node)) if self._guide else None

    def position_after(self, node: int) -> int:
        return len(self.tokens) + self.tree.depths[node]

    def winner(self, node: int) -> str | None:
        """The drafter that gets the credit for a node, which is the one that was surest of it."""
        guesses = self.guesses[node]
        return max(guesses, key=lambda drafter: guesses[drafter].chance, default=None)
