"""Stores the target's features for each cached token, on the host. Draft heads read them."""

from collections.abc import Sequence

import numpy as np

from specc.runtime.bundle.contract import FEATURE_PAGES, state_sizes
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Features, Indices
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.system import allocate


class FeaturePages:
    def __init__(self, model: ModelEntry, pages: int) -> None:
        size = model.contract.host_states[FEATURE_PAGES].nbytes(state_sizes(pages))
        floats = allocate(size, huge_pages=False)[:size].view(np.float32)
        self._by_slot = floats.reshape(pages * PAGE_SIZE, -1, model.architecture.hidden_size)

    def write(self, slots: Indices, features: Features) -> None:
        self._by_slot[slots] = features.reshape(-1, *self._by_slot.shape[1:])

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        for source, destination in moves:
            self._by_slot[destination] = self._by_slot[source]

    def read(self, slots: Sequence[int], places: Sequence[int]) -> Features:
        """Returns a row for each slot. `places` picks which layers' features it joins."""
        width = len(places) * self._by_slot.shape[2]
        return self._by_slot[np.ix_(slots, places)].reshape(len(slots), width)
