"""The record of one pass of the target that gave a request new tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from specc.runtime.results import TokenLogprobs
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.tree import ROOT


class Step(NamedTuple):
    tokens: Sequence[int]
    winners: Sequence[str | None]  # The drafter of each token. The last is the target's own.
    logprobs: Sequence[TokenLogprobs]  # Empty unless the request asked for them.
    rows: int  # The nodes that the target scored, with the root.
    # For each drafter, at its place in the request: its scored nodes, and whether it went unasked.
    proposed: Sequence[int]
    skipped: Sequence[int]
    tree: Callable[[], "ScoredTree"]  # A GPU's tree is read only if someone wants to see it.


class ScoredTree(NamedTuple):
    draft: Draft
    scored: Sequence[int]  # The draft's nodes that the target scored, depth first.
    path: Sequence[int]  # The accepted nodes, from the root. A new token follows each.

    def step(
        self, tokens: Sequence[int], logprobs: Sequence[TokenLogprobs], places: Mapping[str, int]
    ) -> Step:
        draft, scored, path = self
        size = max(places.values(), default=-1) + 1
        proposed, skipped = [0] * size, [1] * size
        for node in scored[1:]:
            for name in draft.guesses[node]:
                proposed[places[name]] += 1
        for name in draft.asked[ROOT]:
            skipped[places[name]] = 0
        winners = [*map(draft.winner, path[1:]), None]
        return Step(tokens, winners, logprobs, len(scored), proposed, skipped, lambda: self)
