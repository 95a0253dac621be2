"""DFlash and DSpark: one pass gives a distribution for each of the next positions.

A node's children come from its depth's distribution, so the likeliest paths make the tree, as in
DDTree. DSpark and DFlash 2 then add a bias that depends on the node's own token.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specc.runtime.engines.scores import Candidates, Scores
from specc.runtime.execution.batching import Task
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import NO_PARENT
from specc.runtime.limits import MARKOV_CANDIDATES, PREFILL_CHUNK
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.head import HeadDrafter
from specc.runtime.speculation.verifiers import Verifier

_CANDIDATES = 48  # Each depth keeps this many tokens, since a level may want more than the root.


class BlockDrafter(HeadDrafter):
    def __init__(
        self, number: int, runner: Runner, target: Runner, verifier: Verifier, scope: Scope
    ) -> None:
        super().__init__(number, runner, target, verifier, scope)
        assert runner.model.draft_head
        self._design = design = runner.model.draft_head
        self.least_rows, self.levels = design.block_size, design.levels
        self._markov = runner.host_tensors.get("markov")  # [before or after, token, rank]
        self._by_depth: list[Candidates] = []
        self._gates = np.ones((design.levels, 1), np.float32)  # They multiply each depth's bias.

    def score(self, draft: Draft, nodes: Sequence[int], children: int) -> Task[None]:
        yield from self._catch_up(draft)
        design, sequence = self._design, self._sequence
        tokens = [
            *draft.tokens[sequence.prefix_len :],
            *[design.mask_token] * (design.block_size - 1),
        ]
        context = len(tokens) - design.block_size
        if context >= PREFILL_CHUNK or not sequence.reserve(sequence.prefix_len + len(tokens)):
            return
        segment = sequence.extend(tokens, range(NO_PARENT, len(tokens) - 1), design.block_size)
        sequence.commit(range(context))
        if not design.causal:
            masks = [*segment.masks[:context], *[segment.masks[-1]] * design.block_size]
            segment = replace(segment, masks=masks)
        fed = self._fed(segment, segment.positions[:context])
        scores = yield from self._run(0, fed, draft.tokens)
        count = _CANDIDATES if self._markov is None else MARKOV_CANDIDATES
        if design.selector_top_k:
            count, self._gates = design.selector_top_k, scores.features()[-design.levels :].copy()
        self._by_depth = self._top_k(scores, max(count, children))[-design.levels :]

    def is_ready(self, node: int) -> bool:
        return bool(self._by_depth)

    def commit(
        self, draft: Draft, scored: Sequence[int], scores: Scores, tokens: Sequence[int]
    ) -> None:
        self._by_depth = []

    def release(self) -> None:
        super().release()
        self._by_depth = []

    def _candidates(self, draft: Draft, node: int, children: int) -> Candidates | None:
        if (depth := draft.tree.depths[node]) >= self.levels:
            return None
        tokens, logits, probabilities = self._by_depth[depth]
        count = self._verifier.candidates(children)
        if self._markov is None:
            return Candidates(tokens[:count], logits[:count], probabilities[:count])
        before, after = self._markov
        bias = after[tokens].astype(np.float32) @ (
            before[draft.tree.tokens[node]] * self._gates[depth]
        )
        logits = np.nan_to_num(logits + bias, neginf=-1e9, posinf=1e9)  # A head may be broken.
        weights = np.exp(logits - logits.max())
        best = np.argsort(-logits, kind="stable")[:count]
        return Candidates(tokens[best], logits[best], weights[best] / weights.sum())
