"""One step's merged tree, with who proposed each node and how."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from specc.runtime.engines.base import Indices
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.sampling import Probabilities
from specc.runtime.speculation.tree import TokenTree
from specc.runtime.text.grammar.matcher import Mask

_BANDS = 5  # of chance, within which guesses count as alike


class Trial(NamedTuple):
    """A drawn token, with the very distribution that it was drawn from."""

    support: Indices
    probabilities: Probabilities
    drawn: int  # an index into both


class Guess(NamedTuple):
    token: int
    rank: int  # among this drafter's guesses for the same parent
    probability: float  # the drafter's own
    chance: float  # a first estimate that the target accepts it
    trial: Trial | None = None

    @property
    def band(self) -> int:
        return int(self.chance * _BANDS)


class Draft:
    def __init__(self, tokens: Sequence[int], guide: Guide | None = None) -> None:
        self._guide = guide
        self.tokens = tokens  # the prompt and the answer so far; the last is the root's
        self.tree = TokenTree(tokens[-1])
        self.guesses: dict[int, dict[str, Guess]] = defaultdict(dict)  # by node, then drafter
        self.asked: dict[int, list[str]] = defaultdict(list)  # the drafters that expanded a node
        # In the order drawn, and apart from the nodes: two trials may share a node, or have none.
        self.trials: dict[int, list[Trial]] = {}
        # For a shape that adds only some guesses: all of them by parent, with drafter and kind.
        self.offers: dict[int, list[tuple[str, Guess, Hashable]]] = {}
        self.seconds = 0.0  # what `auto` expects its drafting and scoring to take

    def add(self, parent: int, drafter: str, guesses: Sequence[Guess]) -> list[int]:
        """Merges one drafter's children of `parent` into the tree, and returns their nodes."""
        self.asked[parent].append(drafter)
        nodes = [self.tree.add(parent, guess.token) for guess in guesses]
        for node, guess in zip(nodes, guesses, strict=True):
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
        """Those of them that its children may hold."""
        return self._guide.for_drafters(self.tokens_below_root(node)) if self._guide else None

    def position_after(self, node: int) -> int:
        return len(self.tokens) + self.tree.depths[node]

    def winner(self, node: int) -> str:
        """Who gets the credit for a node: the drafter that was surest of it."""
        guesses = self.guesses[node]
        return max(guesses, key=lambda drafter: guesses[drafter].chance)
