"""Runs a bundle's vision encoder, a tile at a time, and remembers the latest tiles' embeddings."""

from collections import OrderedDict
from concurrent.futures import Future
from functools import cached_property, partial

import numpy as np

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.base import Batch, Engine
from specc.runtime.engines.scores import Features
from specc.runtime.errors import SpeccError
from specc.runtime.execution.scope import Scope
from specc.runtime.execution.turns import Pause, Sliced
from specc.runtime.images.patches import encoder_inputs
from specc.runtime.images.tiling import Pixels, Size
from specc.runtime.limits import ENCODED_TOKENS
from specc.runtime.options import pages_for


class ImageEncoder:
    """Only the scheduler's thread may use it. Its engine opens when the first tile comes."""

    def __init__(self, bundle: Bundle, model: ModelEntry, backend: Backend) -> None:
        assert model.vision
        self.spec = model.vision
        self.has_budget = backend.plan.has_budget
        self.passes = 0
        self._backend = backend
        self._engine: Engine | None = None
        self._bundle, self._model = bundle, model
        self._capacity = ENCODED_TOKENS if backend.plan.cache.prefix_sharing else 0
        self._known: OrderedDict[bytes, Features] = OrderedDict()  # It is in LRU order.
        self._work: Sliced[Features] | None = None

    def open(self) -> Engine:
        if self._engine is None:
            pages = pages_for(self._model.context_length)
            self._engine = self._backend.open(self._bundle, self._model, pages)
        return self._engine

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        entries = self._model.host_tensors.items()
        return {name: self._bundle.tensor(self._model, entry) for name, entry in entries}

    def recall(self, scope: Scope, tile: bytes) -> Features | None:
        """As with pages, a request finds only what its scope lets it read."""
        for key in (salt + tile for salt in (scope.salt, *scope.readable)):
            if key in self._known:
                self._known.move_to_end(key)
                return self._known[key]
        return None

    def remember(self, scope: Scope, tile: bytes, embeddings: Features) -> None:
        self._known[scope.salt + tile] = embeddings
        while sum(map(len, self._known.values())) > self._capacity:
            self._known.popitem(last=False)

    def start(self, pixels: Pixels, grid: Size) -> Future[Features] | None:
        """Takes a tile, unless it is busy with another. Only `run_until` gets on with the work."""
        if self._work and not self._work.outcome.done():
            return None
        self._work = Sliced(partial(self.encode, pixels, grid))
        return self._work.outcome

    def run_until(self, deadline: float) -> None:
        if self._work:
            self._work.run_until(deadline)

    def abandon(self, outcome: Future[Features] | None = None) -> None:
        """Drops the tile with this outcome, or by default whichever it is busy with."""
        if self._work and outcome in (None, self._work.outcome):
            self._work.abandon()
            self._work = None

    def encode(self, pixels: Pixels, grid: Size, pause: Pause = lambda: None) -> Features:
        given = encoder_inputs(self.spec, self.tables, pixels, grid)
        with (engine := self.open()).pausing(pause):
            scores = engine.run(Batch.of_patches(given, self.spec.merged))
        self.passes += 1
        if not np.isfinite(embeddings := scores.features().copy()).all():
            raise SpeccError(
                "the vision encoder gave NaN or infinity; compile again with --weights bf16 or fp32"
            )
        return embeddings
