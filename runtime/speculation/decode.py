"""The decode loop, as one request sees it: draft, score, verify, commit."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from time import perf_counter

from specc.runtime.engines.base import Segment
from specc.runtime.engines.scores import Scores
from specc.runtime.execution.batching import TARGETS_TURN, Call, Task
from specc.runtime.execution.prompt_images import PromptImages
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.options import Options
from specc.runtime.results import TokenLogprobs
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.base import Drafter
from specc.runtime.speculation.guide import Guide
from specc.runtime.speculation.shapes.base import BatchLoad, TreeShape
from specc.runtime.speculation.step import ScoredTree, Step
from specc.runtime.speculation.tree import ROOT
from specc.runtime.speculation.verifiers import Verifier


class Request:
    """Generates up to `max_tokens` or the end of the context. Its caller looks for end tokens."""

    needs_host = True  # Whether the host must see each pass's results before the next is queued.

    def __init__(
        self,
        target: Runner,
        prompt: Sequence[int],
        options: Options,
        scope: Scope,
        verifier: Verifier,
        shape: TreeShape,
        drafters: Sequence[Drafter],
        guide: Guide | None = None,
        images: PromptImages | None = None,
    ) -> None:
        self.tokens = prompt  # It is replaced, never changed, so requests can share a prompt.
        self.decoding = False  # If not, it is waiting or in prefill.
        self.cached_tokens = 0  # How many of the prompt's tokens it found in the prefix cache.
        self._was_preempted = False
        self.prompt_logprobs: list[TokenLogprobs] = []  # They start at the prompt's second token.
        self._prompt_len = len(prompt)
        # The last position of the context still predicts a token.
        self._end = min(len(prompt) + max(options.max_tokens, 1), target.context_length + 1)
        self._target = target
        self._images = images
        self._sequence = KvSequence(target.pool, scope, images.keys if images else ())
        self._restoring: Iterator[None] = iter(())
        self._logprobs = options.logprobs
        self._prompt_alternatives = options.prompt_logprobs
        self.guide = guide
        self._verifier = verifier
        self._shape = shape
        self._drafters = drafters
        # Each drafter's place in a step's counts.
        self.drafter_places = {drafter.name: place for place, drafter in enumerate(drafters)}

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= self._end

    @property
    def written(self) -> int:
        return len(self.tokens) - self._prompt_len

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self._sequence.prefix_len

    @property
    def pages(self) -> int:
        return self._sequence.pages

    @property
    def draft_prefill_seconds(self) -> float:
        return sum(drafter.prefill_seconds for drafter in self._drafters)

    @cached_property
    def expected_prefill(self) -> int:
        """The tokens that a waiting request must prefill, by the cache as it was at first."""
        with closing(self._sequence):
            self._sequence.match_prefix(self._matchable)
            return self.pending_tokens

    def admit(self, spare_pages: int) -> bool:
        """Matches a cached prefix and reserves the rest, if `spare_pages` would be left."""
        self._sequence.match_prefix(self._matchable)
        if not self._sequence.reserve(len(self.tokens), spare_pages):
            self._sequence.close()
            return False
        # After a preemption it finds its own pages, which do not count.
        if not self._was_preempted:
            self.cached_tokens = self._sequence.prefix_len
        self._restoring = self._sequence.restore(self._matchable)
        for drafter in self._drafters:
            drafter.admit(self.tokens, self._sequence)
        return True

    def chunk_rows(self, most: int) -> int:
        """Returns the size of its next chunk. An image that cannot be cut may exceed `most`."""
        start, rows = self._sequence.prefix_len, min(self.pending_tokens, most)
        return self._images.chunk_end(start, start + rows) - start if self._images else rows

    def reserve_root(self) -> bool:
        return self._sequence.reserve(len(self.tokens))

    def wanted_nodes(self, load: BatchLoad) -> int:
        return self._shape.max_nodes(load)

    def reserve_tree(self, load: BatchLoad, sharers: int) -> BatchLoad:
        """Limits the tree to what fits, and reserves that. Cutting it later would bias samples."""
        room = self._sequence.room(sharers) - 1
        load = load._replace(max_nodes=min(load.max_nodes, room))
        load = load._replace(max_nodes=self._shape.max_nodes(load))
        self._sequence.reserve(len(self.tokens) + load.max_nodes, nodes=1 + load.max_nodes)
        return load

    def trim(self) -> None:
        """Gives back the pages that only its earlier trees needed."""
        self._sequence.trim(len(self.tokens))

    def release(self) -> None:
        """Frees its cache. It can be admitted again, and then continues from the same tokens."""
        self.decoding, self._was_preempted = False, True
        with ExitStack() as holders:  # Each is released, even if another raises.
            holders.callback(self._sequence.close)
            for holder in filter(None, (self._images, *self._drafters)):
                holders.callback(holder.release)

    def prefill(self, rows: int) -> Task[Step | None]:
        """Runs the next chunk of pending tokens. The last chunk gives a new token."""
        if self._restore(rows):
            return None
        tokens, start = self.tokens, self._sequence.prefix_len
        images, costs = self._images, self._target.costs
        if images and images.encode(start, start + rows, costs.seconds(rows)):
            return None
        self.decoding = rows == self.pending_tokens
        scored = rows if self._scores_prompt else 1 if self.decoding else 0
        chunk = self._sequence.extend_chain(tokens[start : start + rows], scored)
        draft = Draft(tokens, self.guide)
        draws = self._verifier.draws(draft, [0] * scored)
        shaping = self._verifier.shaping(draft, [ROOT], [NO_PARENT]) if self.decoding else None
        chunk = replace(chunk, draws=draws, shaping=shaping)
        scores = yield from self._score(chunk)
        if self._scores_prompt:
            self.prompt_logprobs += self._logprobs_in_prompt(scores, start, rows)
        return self._verify(draft, {ROOT: scored - 1}, scores) if self.decoding else None

    def step(self, load: BatchLoad) -> Task[Step | None]:
        draft = Draft(self.tokens, self.guide)
        max_depth = self._end - len(self.tokens) - 1
        kept = yield from self._shape.grow(draft, self._drafters, max_depth, load)

        nodes = draft.tree.depth_first(kept)
        rows = {node: row for row, node in enumerate(nodes)}
        tokens = [draft.tree.tokens[node] for node in nodes]
        parents = [rows.get(draft.tree.parents[node], NO_PARENT) for node in nodes]
        draws = self._verifier.draws(draft, map(draft.tree.depths.__getitem__, nodes))
        shaping = self._verifier.shaping(draft, nodes, parents)
        segment = self._sequence.extend(tokens, parents, len(nodes), draws=draws, shaping=shaping)
        scores = yield from self._score(segment)

        step = self._verify(draft, rows, scores)

        self._sequence.commit([rows[node] for node in step.tree().path])
        self._shape.learn(draft, step.tokens, load)
        for drafter in self._drafters:
            drafter.commit(draft, nodes, scores, step.tokens)
        return step

    @property
    def _scores_prompt(self) -> bool:
        is_asked = self._prompt_alternatives is not None
        return is_asked and len(self.prompt_logprobs) < self._prompt_len - 1

    @property
    def _matchable(self) -> Sequence[int]:
        """The cache holds no logits, so rows that are still to be scored must run."""
        return self.tokens[: len(self.prompt_logprobs) + 1] if self._scores_prompt else self.tokens

    def _restore(self, rows: int) -> bool:
        """Reads the disk's pages for as long as these rows would take, and says if it had any."""
        before, end = self._sequence.prefix_len, perf_counter() + self._target.costs.seconds(rows)
        if any(perf_counter() > end for _ in self._restoring):
            return True
        if (after := self._sequence.prefix_len) > before and not self._was_preempted:
            self.cached_tokens = after
        return after > before

    def _logprobs_in_prompt(self, scores: Scores, start: int, rows: int) -> list[TokenLogprobs]:
        count = self._prompt_alternatives or 0
        places = range(len(self.prompt_logprobs), min(start + rows, self._prompt_len - 1))
        for place in places:
            scores.argmax(place - start)  # This raises if the row holds NaN.
        following = self.tokens[places.start + 1 : places.stop + 1]
        return scores.logprobs([place - start for place in places], following, count)

    def _score(self, segment: Segment) -> Task[Scores]:
        segment = self._images.fed(segment) if self._images else segment
        scores = yield Call(TARGETS_TURN, self._target, segment)
        self._sequence.cache_full_pages(self.tokens)
        return scores

    def _verify(self, draft: Draft, rows: dict[int, int], scores: Scores) -> Step:
        new = self._verifier.walk(draft, rows, scores)
        self.tokens = [*self.tokens, *new]  # The draft keeps the old list.
        if self.guide:
            self.guide.commit(new)
        path = draft.tree.follow(new[:-1])
        logprobs = []
        if self._logprobs is not None:
            logprobs = scores.logprobs([rows[node] for node in path], new, self._logprobs)
        return ScoredTree(draft, [*rows], path).step(new, logprobs, self.drafter_places)
