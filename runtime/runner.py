"""One model, ready to run: its engine, the books of its pages, and what its passes cost."""

from collections.abc import Sequence
from time import perf_counter

from specc.runtime.bundle import Bundle
from specc.runtime.cache import CachedText, PagePool, pool_pages
from specc.runtime.costs import PassCosts
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.contract import PREFILL_CHUNK, Batch, Engine, Scores, Segment
from specc.runtime.manifest import ModelEntry


class Runner:
    def __init__(self, model: ModelEntry, engine: Engine, pages: int) -> None:
        self.model = model
        self.pool = PagePool(pages)
        self.costs = PassCosts()
        self.engine = engine
        self._prefill_seconds = 0.0

    @property
    def decode_seconds(self) -> float:
        """Time inside the engine so far, less that spent on prompts."""
        return self.engine.busy_seconds - self._prefill_seconds

    def run(self, segment: Segment) -> Scores:
        start = perf_counter()
        scores = self.engine.run(Batch.pack([segment]))
        self.costs.record(len(segment.tokens), perf_counter() - start)
        return scores

    def feed(self, cached: CachedText, tokens: Sequence[int]) -> Scores:
        """Appends certain tokens to the text, in chunks, and scores the last one."""
        for start in range(0, len(tokens), PREFILL_CHUNK):
            end = start + PREFILL_CHUNK
            scores = self.run(cached.extend_chain(tokens[start:end], int(end >= len(tokens))))
        return scores

    def prefill(self, cached: CachedText, prompt: Sequence[int]) -> Scores:
        before = self.engine.busy_seconds
        scores = self.feed(cached, prompt)
        self._prefill_seconds += self.engine.busy_seconds - before
        return scores


def open_runners(bundle: Bundle, backend: Backend) -> list[Runner]:
    """The target's, then the drafters'."""
    return [open_runner(bundle, model, backend) for model in bundle.manifest.models]


def open_runner(bundle: Bundle, model: ModelEntry, backend: Backend) -> Runner:
    pages = pool_pages(model.context_length)
    return Runner(model, backend.open(bundle, model, pages), pages)
