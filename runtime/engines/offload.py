"""Streams layers through two buffers, called slots. One loads while the other is in use."""

import os
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import cycle

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.memory import SLOTS
from specc.runtime.system import Bytes, DirectFile, allocate


class LayerStream:
    """A layer is always loaded into the same slot, so an engine binds its weights once."""

    def __init__(self, model: ModelEntry, layers: Sequence[int]) -> None:
        self.slot_of = {layer: index % SLOTS for index, layer in enumerate(layers)}
        self._extents = {layer: model.layer_extent(layer) for layer in layers}
        self._slot_bytes = max(map(len, self._extents.values()))
        # This gives each streamed tensor's slot, and its offset in that slot.
        self.places = {
            name: (slot, tensor.offset - self._extents[layer].start)
            for layer, slot in self.slot_of.items()
            for name, tensor in model.layer_tensors(layer).items()
        }
        self._turns: list[Iterator[int]] = [cycle(layers[slot::SLOTS]) for slot in range(SLOTS)]
        self._in_use: int | None = None

    def use(self, slot: int | None) -> None:
        """Call it before computing with a slot's weights, or with None before resident ones."""
        if slot != self._in_use:
            if self._in_use is not None:
                self._fill(self._in_use, next(self._turns[self._in_use]))
            if slot is not None:
                self._wait(slot)
            self._in_use = slot

    def end_pass(self) -> None:
        """Frees the last slot, so that the next pass's first layers start to load."""
        self.use(None)

    def _start(self) -> None:
        for slot, layers in enumerate(self._turns):
            self._fill(slot, next(layers))

    def _fill(self, slot: int, layer: int) -> None:
        raise NotImplementedError

    def _wait(self, slot: int) -> None:
        raise NotImplementedError


_Read = tuple[range, Bytes, Future[None]]


class DiskStream(LayerStream):
    def __init__(self, bundle: Bundle, model: ModelEntry, layers: Sequence[int]) -> None:
        super().__init__(model, layers)
        self.slots = [allocate(self._slot_bytes) for _ in range(SLOTS)]
        self._addresses = [range(s.ctypes.data, s.ctypes.data + s.size) for s in self.slots]
        self._file = bundle.direct_files[model.weights]
        self._layers: dict[int, int] = {}  # The layer that each slot holds, or is loading.
        self._arrivals: dict[int, Future[None]] = {}
        self._start_reader()
        self._start()

    def use(self, slot: int | None) -> None:
        if self._process != os.getpid():  # A forked child has lost the thread and its reads.
            self._start_reader()
            for filled, layer in self._layers.items():
                self._fill(filled, layer)
        super().use(slot)

    def use_address(self, address: int) -> None:
        self.use(next((i for i, held in enumerate(self._addresses) if address in held), None))

    def _start_reader(self) -> None:
        self._process = os.getpid()
        self._reads: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        # An executor would refuse work once the main thread has ended.
        arguments = (self._file, self._reads)
        threading.Thread(target=_read_all, args=arguments, name="specc-disk", daemon=True).start()
        weakref.finalize(self, self._reads.put, None).atexit = False

    def _fill(self, slot: int, layer: int) -> None:
        self._layers[slot], self._arrivals[slot] = layer, Future()
        self._reads.put((self._extents[layer], self.slots[slot], self._arrivals[slot]))

    def _wait(self, slot: int) -> None:
        self._arrivals[slot].result()


def _read_all(file: DirectFile, reads: queue.SimpleQueue[_Read | None]) -> None:
    for extent, slot, arrival in iter(reads.get, None):
        try:
            file.read(extent, slot)
        except Exception as error:
            arrival.set_exception(error)
        else:
            arrival.set_result(None)
