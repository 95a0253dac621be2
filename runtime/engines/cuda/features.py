"""Copies features between a pass's tensors and the feature pages, without leaving the GPU."""

import numpy as np

from specc.runtime.bundle.contract import FEATURES_IN, FEATURES_OUT
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import Bindings
from specc.runtime.engines.cuda.device import Device, pinned_array
from specc.runtime.engines.cuda.kernels import Kernels, RowCopy
from specc.runtime.engines.features import FeaturePages


def store_features(
    device: Device, kernels: Kernels, pages: FeaturePages, bindings: Bindings
) -> None:
    """Enqueues what `FeaturePages.store` does, after a pass of the target."""
    (slots, layers, size), (bucket, shapes, addresses) = pages.shape, bindings
    shared = {"destination": pages.address, "width": layers * size, "limit": slots}
    moves = addresses["moves"]
    pairs = {"source_rows": moves, "destination_rows": moves + 4, "index_stride": 2}
    moved = RowCopy(pages.address, rows=shapes["moves"][0], **pairs, **shared)
    kernels.copy_rows(moved, device.stream)
    written = {"destination_rows": addresses["slots"], "index_stride": 1, "rows": bucket.rows}
    kernels.copy_rows(RowCopy(addresses[FEATURES_OUT], **written, **shared), device.stream)


class FeatureReader:
    """Fills a draft head's `features_in` from the target's feature pages."""

    def __init__(
        self, device: Device, kernels: Kernels, pages: FeaturePages, places: list[int], rows: int
    ) -> None:
        self._device, self._kernels, self._pages = device, kernels, pages
        self.places, self.layers = np.array(places, np.int32), pages.shape[1]
        # A part is one layer's features in one slot. The kernel reads their numbers from here.
        self._parts = pinned_array(device, np.int32, rows, len(places))

    def read(self, batch: Batch, bindings: Bindings) -> None:
        """Enqueues what `FeaturePages.read` does, before a pass of the head."""
        if rows := len(wanted := batch.index("feature_slots")):
            self._parts[:rows] = wanted[:, None] * self.layers + self.places
            self.copy(self._parts.ctypes.data, rows, bindings)

    def copy(self, parts: int, rows: int, bindings: Bindings) -> None:
        """The same, for parts whose numbers lie at this address."""
        (slots, layers, size), count = self._pages.shape, rows * len(self.places)
        ends = self._pages.address, bindings.addresses[FEATURES_IN], parts
        call = RowCopy(*ends, index_stride=1, rows=count, width=size, limit=slots * layers)
        self._kernels.copy_rows(call, self._device.stream)
