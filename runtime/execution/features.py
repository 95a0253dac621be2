"""The target's features for each cached token, which draft heads read."""

from collections.abc import Sequence

import numpy as np

from specc.runtime.bundle.contract import FEATURE_PAGES, state_sizes
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch, Features
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.system import allocate


class FeaturePages:
    """They have the KV cache's slots and moves, so they are shared and freed with its pages."""

    def __init__(self, model: ModelEntry, pages: int) -> None:
        size = model.contract.host_states[FEATURE_PAGES].nbytes(state_sizes(pages))
        floats = allocate(size, huge_pages=False)[:size].view(np.float32)
        self._by_slot = floats.reshape(pages * PAGE_SIZE, -1, model.architecture["hidden_size"])

    def write(self, batch: Batch, features: Features) -> None:
        sources, destinations = batch.moves.T
        self._by_slot[destinations] = self._by_slot[sources]
        self._by_slot[batch.slots] = features.reshape(-1, *self._by_slot.shape[1:])

    def read(self, slots: Sequence[int], places: Sequence[int]) -> Features:
        """A row for each slot, with the features at these places side by side."""
        width = len(places) * self._by_slot.shape[2]
        return self._by_slot[np.ix_(slots, places)].reshape(len(slots), width)
