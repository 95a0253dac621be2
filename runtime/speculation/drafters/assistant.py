"""Gemma 4's assistant: a few small layers that attend to the target's own KV cache."""

from collections.abc import Sequence

from specc.runtime.engines.base import Segment
from specc.runtime.engines.scores import Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.groups import Holdings
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.eagle import EagleDrafter
from specc.runtime.speculation.tree import ROOT


class AssistantDrafter(EagleDrafter):
    """It caches nothing. Every node has the root's position, and sees the tokens before the root.

    So a node knows its ancestors only through its parent's output.
    """

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        self._in_target = in_target

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        self._best = {}

    def lend(self, entries: int, sharers: int) -> Holdings:
        return Holdings()

    def _catch_up(self, draft: Draft) -> Task[None]:
        yield from ()

    def _cached(self, tokens: Sequence[int]) -> Sequence[int]:
        return ()

    def _segment(self, draft: Draft, nodes: Sequence[int]) -> Segment | None:
        segment = self._in_target.peek([draft.tree.tokens[node] for node in nodes])
        if nodes[0] == ROOT:
            return self._fed(segment, [self._in_target.prefix_len - 1])
        return self._with_parents(segment, draft, nodes)
