"""Copies features between a pass's tensors and the feature pages, without leaving the GPU."""

from collections.abc import Mapping

import numpy as np

from specc.runtime.bundle.contract import FEATURES_IN, FEATURES_OUT
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.device import Device, pinned_array
from specc.runtime.engines.cuda.kernels import Kernels, RowCopy
from specc.runtime.engines.features import FeaturePages


def store_features(
    device: Device,
    kernels: Kernels,
    pages: FeaturePages,
    batch: Batch,
    addresses: Mapping[str, int],
) -> None:
    """Enqueues what `FeaturePages.store` does, after a pass of the target."""
    (slots, layers, size), moves = pages.shape, addresses["moves"]
    shared = {"destination": pages.address, "width": layers * size, "limit": slots}
    if count := len(batch.moves):
        pairs = {"source_rows": moves, "destination_rows": moves + 4, "index_stride": 2}
        kernels.copy_rows(RowCopy(pages.address, rows=count, **pairs, **shared), device.stream)
    written = {"destination_rows": addresses["slots"], "index_stride": 1, "rows": len(batch.slots)}
    kernels.copy_rows(RowCopy(addresses[FEATURES_OUT], **written, **shared), device.stream)


class FeatureReader:
    """Fills a draft head's `features_in` from the target's feature pages."""

    def __init__(
        self, device: Device, kernels: Kernels, pages: FeaturePages, places: list[int], rows: int
    ) -> None:
        self._device, self._kernels, self._pages = device, kernels, pages
        self._places = np.array(places, np.int32)
        # A part is one layer's features in one slot. The kernel reads their numbers from here.
        self._parts = pinned_array(device, np.int32, rows, len(places))

    def read(self, batch: Batch, addresses: Mapping[str, int]) -> None:
        """Enqueues what `FeaturePages.read` does, before a pass of the head."""
        (slots, layers, size), wanted = self._pages.shape, batch.index("feature_slots")
        if len(parts := self._parts[: len(wanted)]):
            parts[:] = wanted[:, None] * layers + self._places
            ends = self._pages.address, addresses[FEATURES_IN], parts.ctypes.data
            call = RowCopy(*ends, index_stride=1, rows=parts.size, width=size, limit=slots * layers)
            self._kernels.copy_rows(call, self._device.stream)
