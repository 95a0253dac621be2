"""Copies parts of a GPU's states through pinned memory, in the order of the engine's stream."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np

from specc.runtime.bundle.files import checksum
from specc.runtime.engines.cuda.device import Device
from specc.runtime.engines.cuda.kernels import Kernels, RowCopy
from specc.runtime.engines.state_memory import Span
from specc.runtime.system import Bytes, map_file

_WORD = 4  # The kernel copies this many bytes at a time.


class DeviceMemory:
    def __init__(self, device: Device, kernels: Kernels, addresses: Mapping[str, int]) -> None:
        self.maker = f"cuda {checksum([map_file(Path(kernels.library._name))])}"
        self._device, self._kernels, self._addresses = device, kernels, addresses
        self._pinned: Bytes = np.empty(0, np.uint8)

    def read(self, spans: Sequence[Span]) -> None:
        with self._device.current():
            staged = self._staged(spans)
            for span, part in zip(spans, staged, strict=True):
                self._copy(self._addresses[span.state] + span.offset, part.ctypes.data, len(part))
            self._device.wait()
        for span, part in zip(spans, staged, strict=True):
            span.host[:] = part

    def write(self, spans: Sequence[Span]) -> None:
        with self._device.current():
            for span, part in zip(spans, self._staged(spans), strict=True):
                part[:] = span.host
                self._copy(part.ctypes.data, self._addresses[span.state] + span.offset, len(part))
            self._device.wait()  # The next call overwrites the pinned memory.

    def _staged(self, spans: Sequence[Span]) -> list[Bytes]:
        *starts, size = accumulate((len(span.host) for span in spans), initial=0)
        if size > len(self._pinned):  # It is never freed, so it grows in few steps.
            self._pinned = self._device.pinned(1 << (size - 1).bit_length())
        return [self._pinned[at:][: len(span.host)] for at, span in zip(starts, spans, strict=True)]

    def _copy(self, source: int, destination: int, size: int) -> None:
        call = RowCopy(source, destination, rows=1, width=size // _WORD, limit=1)
        self._kernels.copy_rows(call, self._device.stream)
