"""Streams layers from pinned host memory to a GPU, on a second CUDA stream."""

from collections.abc import Sequence

import torch

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.memory import SLOTS
from specc.runtime.engines.offload import LayerStream


class PinnedStream(LayerStream):
    """Every pass enqueues the same copies and never blocks, so a CUDA graph can capture them."""

    def __init__(
        self, bundle: Bundle, model: ModelEntry, layers: Sequence[int], device: torch.device
    ) -> None:
        super().__init__(model, layers)
        self.slots = torch.empty(
            (SLOTS, -(-self._slot_bytes // 256) * 256), dtype=torch.uint8, device=device
        )
        self._device = device
        self._copies = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._arrivals: dict[int, torch.cuda.Event] = {}
        self._pinned = {}
        for layer, extent in self._extents.items():
            self._pinned[layer] = torch.empty(len(extent), dtype=torch.uint8, pin_memory=True)
            self._pinned[layer].numpy()[:] = bundle.read(model.weights, extent)
        self._start()
        self.end_pass()

    def end_pass(self) -> None:
        """A capture must end with its streams joined, and cannot wait for an earlier event."""
        super().end_pass()
        torch.cuda.current_stream(self._device).wait_stream(self._copies)
        self._arrivals.clear()

    def _fill(self, slot: int, layer: int) -> None:
        self._copies.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._copies):
            source = self._pinned[layer]
            self.slots[slot, : len(source)].copy_(source, non_blocking=True)
        self._arrivals[slot] = self._copies.record_event()

    def _wait(self, slot: int) -> None:
        if slot in self._arrivals:
            torch.cuda.current_stream(self._device).wait_event(self._arrivals[slot])
