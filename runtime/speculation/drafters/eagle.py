"""EAGLE-3 (Li et al., 2025): one small layer, which continues from the target's features.

A multi-token prediction head drafts in the same way.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from specc.runtime.engines.base import Segment
from specc.runtime.engines.scores import Features, Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.sequence import ExtraKey
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.head import HeadDrafter
from specc.runtime.speculation.tree import ROOT


class EagleDrafter(HeadDrafter):
    """Entry t of its cache pairs token t + 1 with the features at t.

    Below the root the target has no features yet, and a node takes its parent's output instead.
    """

    _hidden: dict[int, Features]  # The head's output at each node that it scored in this step.

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        depth_of = draft.tree.depths.__getitem__
        paths = (step for node in nodes for step in draft.tree.path_to(node))
        unscored = [node for node in dict.fromkeys(paths) if not self.is_ready(node)]
        for _, group in groupby(sorted(unscored, key=depth_of), depth_of):
            yield from super().score(draft, level := [*group], children)
            if not self.is_ready(level[0]):  # Its cache is full.
                return

    def extra_calls(self, draft: Draft, node: int) -> int:
        return sum(not self.is_ready(ancestor) for ancestor in draft.tree.path_to(node)[:-1])

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        """Accepted nodes run again in the next step, with the target's own features."""
        super().commit(draft, scored, scores, tokens[:1])

    def _extra_keys(self, tokens: Sequence[int]) -> Sequence[ExtraKey]:
        """The first token has no entry, but all the features depend on it."""
        return [ExtraKey(0, b"%d" % tokens[0]), *super()._extra_keys(tokens)]

    def _cached(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[1:]

    def _keep(self, nodes: Sequence[int], scores: Scores, count: int) -> None:
        super()._keep(nodes, scores, count)
        if nodes[0] == ROOT:
            self._hidden = {}
        self._hidden.update(zip(nodes, scores.features().copy(), strict=True))

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment | None:
        segment = super()._segment(draft, nodes)
        if segment is None or nodes[0] == ROOT:
            return segment
        return self._with_parents(segment, draft, nodes)

    def _with_parents(self, segment: Segment, draft: Draft, nodes: Sequence[int]) -> Segment:
        parents = [self._hidden[draft.tree.parents[node]] for node in nodes]
        return self._fed(segment, [], np.stack(parents))
