"""The base of all draft heads, which get the target's features along with committed tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specc.runtime.engines.base import HeadRows, Segment
from specc.runtime.engines.scores import Features, Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.sequence import ExtraKey, KvSequence
from specc.runtime.speculation.drafters.model import ModelDrafter


class HeadDrafter(ModelDrafter):
    scores_ahead = may_skip = False
    _in_target: KvSequence

    def admit(self, tokens: Sequence[int], in_target: KvSequence) -> None:
        self._in_target = in_target
        self._sequence.extra_keys = self._extra_keys(tokens)
        super().admit(tokens, in_target)

    def _extra_keys(self, tokens: Sequence[int]) -> Sequence[ExtraKey]:
        """Its cache depends on the features, and so on all that the target's cache depends on."""
        return self._in_target.extra_keys

    def _fed(
        self, segment: Segment, positions: Sequence[int], parent_hidden: Features | None = None
    ) -> Segment:
        """Returns the segment, whose first rows now read the target's features at `positions`."""
        if parent_hidden is None:
            spec = self._runner.model.contract.inputs.get("parent_hidden")
            width = int(spec.shape[1]) if spec else 0
            parent_hidden = np.zeros((len(segment.tokens), width), np.float32)
        slots = self._in_target.feature_slots(positions)
        return replace(segment, head=HeadRows(slots, parent_hidden))

    def _run(self, level: int, segment: Segment, tokens: Sequence[int]) -> Task[Scores]:
        fed = segment if segment.head else self._fed(segment, segment.positions)
        return super()._run(level, fed, tokens)
