"""A runner holds one loaded model: its engine, its page pool, and what its passes cost."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from specc.runtime.bundle.contract import WINDOW
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.base import Batch, Engine, Segment
from specc.runtime.engines.scores import Scores
from specc.runtime.execution.costs import costs_of
from specc.runtime.execution.disk.cache import DiskCache, DiskPages
from specc.runtime.execution.disk.folder import CacheFolder
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.execution.vision import ImageEncoder
from specc.runtime.limits import MAX_TREE_NODES, PREFIX_CACHE_TOKENS, SMALL_CALLS, CallLimits
from specc.runtime.options import UNSHARED, CacheOptions, pages_for


class Runner:
    def __init__(
        self,
        model: ModelEntry,
        engine: Engine,
        cache: CacheOptions = UNSHARED,
        limits: CallLimits = SMALL_CALLS,
        is_streamed: bool = False,
        host_tensors: Mapping[str, NDArray[Any]] | None = None,
    ) -> None:
        self.model = model
        self.engine = engine
        self.stages, self.features = engine.stages, engine.features
        self.draws = engine.draws
        kept = pages_for(cache.tokens or PREFIX_CACHE_TOKENS) if cache.prefix_sharing else 0
        window = model.architecture.pooled_window
        recurrent = model.architecture.recurrent
        pages = cache.pages(model.context_length)
        self.pool = PagePool(pages, kept, window, recurrent, limits.sequences, bool(self.features))
        self.context_length = min(model.context_length, cache.tokens or model.context_length)
        self.prefix_sharing = cache.prefix_sharing
        self.tree_nodes = cache.tree_nodes  # The most nodes in one request's tree.
        is_cramped = cache.tree_nodes < MAX_TREE_NODES
        self.limits = limits._replace(tree_nodes=cache.tree_nodes) if is_cramped else limits
        self.head_tokens = np.array(model.head_tokens, np.int32) if model.head_tokens else None
        self.costs = costs_of(model)
        self.passes = 0
        self.is_streamed = is_streamed  # Whether a pass loads layers that do not fit in memory.
        self.host_tensors = host_tensors or {}
        # If a draft model has another tokenizer: that one, and the target's.
        self.tokenizers: tuple[Tokenizer, Tokenizer] | None = None
        self.disk: DiskCache | None = None
        self.encoder: ImageEncoder | None = None  # Only a target that sees has one.

    def use_disk(self, disk: DiskCache, owner: str) -> None:
        """Keeps its cached prefixes there too. `owner` names the model among all bundles."""
        pool, contract, memory = self.pool, self.model.contract, self.engine.memory()
        self.disk = disk
        pool.disk = DiskPages(disk, memory, f"{owner} pages", contract.page_bytes())
        if windows := pool.window_pool:
            windows.disk = DiskPages(disk, memory, f"{owner} windows", contract.page_bytes(WINDOW))
        if states := pool.state_pools:
            states.snapshots.disk = DiskPages(disk, memory, f"{owner} states", contract.slot_bytes)

    def warm_cache(self) -> None:
        """Before any request, takes the memory that the disk's pages would fill.

        The first use of memory takes several times as long as reading a page into it.
        """
        if self.disk and (pages := self.pool.disk):
            stored = self.disk.folder.size() // pages.size
            for page in range(min(stored, self.pool.pages, pages_for(PREFIX_CACHE_TOKENS))):
                pages.clear(page)

    def run(self, *segments: Segment) -> Scores:
        return self.start(*segments)()

    def start(self, *segments: Segment) -> Callable[[], Scores]:
        """Returns a function that finishes the pass. Only a pipeline works on it before that."""
        batch = Batch.pack(segments)
        return partial(self._finish, batch, self.engine.start(batch))

    def _finish(self, batch: Batch, finish: Callable[[], Scores]) -> Scores:
        start = perf_counter()
        scores = finish()
        self.costs.record(len(batch.slots), perf_counter() - start)
        self.passes += 1
        return scores

    def record(self, rows: int, seconds: float, passes: int = 1) -> None:
        """Counts a call that a GPU has made and timed by itself."""
        self.costs.record(rows // passes, seconds / passes)
        self.engine.busy_seconds += seconds
        self.passes += 1

    def prefill(self, sequence: KvSequence, tokens: Sequence[int]) -> Scores:
        """Appends certain tokens to the sequence, in chunks, and scores the last one."""
        for start in range(0, len(tokens), self.limits.prefill_chunk):
            end = start + self.limits.prefill_chunk
            scored = 1 if end >= len(tokens) else 0
            scores = self.run(sequence.extend_chain(tokens[start:end], scored))
        return scores


def open_runners(bundle: Bundle, backend: Backend) -> list[Runner]:
    """Opens the target, and then each drafter."""
    on_disk = backend.plan.cache.disk
    disk = on_disk and DiskCache(CacheFolder(*on_disk))
    runners = [open_runner(bundle, model, backend) for model in bundle.manifest.models]
    for runner in runners:
        if runner.model.draft_head:
            runner.engine.borrow(runners[0].engine, runner.model.feature_places)
        if runner.model.text:
            runner.tokenizers = bundle.read_tokenizer(runner.model.text), bundle.tokenizer
    if encoder := bundle.manifest.encoder:
        runners[0].encoder = ImageEncoder(bundle, encoder, backend)
    if disk:
        digest = bundle.manifest.digest
        for number, runner in enumerate(runners):
            runner.use_disk(disk, f"{digest} {number}")
    return runners


def open_runner(bundle: Bundle, model: ModelEntry, backend: Backend) -> Runner:
    plan, pages = backend.plan, backend.plan.cache.pages(model.context_length)
    engine, is_streamed = backend.open(bundle, model, pages), bool(plan.streamed_layers(model))
    tensors = {name: bundle.tensor(model, entry) for name, entry in model.host_tensors.items()}
    return Runner(model, engine, plan.cache, plan.limits, is_streamed, tensors)
