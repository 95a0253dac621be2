"""The seats' state on the GPU. The host changes it through patches, which go before a step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from specc.runtime.engines.cuda.device import Device
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.step.records import SEQUENCE, TREE_ROWS, block_tables
from specc.runtime.engines.scores import Indices
from specc.runtime.limits import MAX_TENANTS, PAGE_SIZE, SUFFIX_INDEX_TOKENS
from specc.runtime.system import Bytes

_SEQUENCE_WORDS = SEQUENCE.itemsize // 4


class SeatMemory:
    """A patch takes effect in the stream's order, so no step that is already queued sees it."""

    def __init__(
        self, device: Device, kernels: Kernels, seats: int, models: int, pages: int, width: int
    ) -> None:
        self.seats, self.table_width = seats, width
        self.index_lengths = np.zeros(MAX_TENANTS, np.int32)
        self._device, self._kernels = device, kernels
        words = {
            "sequences": seats * _SEQUENCE_WORDS,
            "tables": 2 * (1 + models) * seats * width,
            "entries": (1 + models) * seats * TREE_ROWS,
            "text": pages * PAGE_SIZE,
            "indices": MAX_TENANTS * SUFFIX_INDEX_TOKENS,
        }
        *starts, size = accumulate(words.values(), initial=0)
        self._starts = dict(zip(words, starts, strict=True))
        self._address = device.zeros(4 * size)
        self.addresses = {name: self._address + 4 * at for name, at in self._starts.items()}
        self._patches: dict[int, Indices] = {}  # The last one for a place replaces the others.
        self._staging: list[Bytes] = [np.empty(0, np.uint8)] * 2  # One for each step in flight.
        self._uploaded, self._uploaded_bytes = 0, 0

    def write_sequence(self, seat: int, sequence: np.ndarray) -> None:
        self._write("sequences", seat * _SEQUENCE_WORDS, np.frombuffer(sequence, np.int32))

    def write_tables(
        self, model: int | None, seat: int, pages: Sequence[int], window_pages: Sequence[int]
    ) -> None:
        """Takes a draft model's number, or None for the target."""
        for table, own in zip(block_tables(model), (pages, window_pages), strict=True):
            if own:
                row = table * self.seats + seat
                self._write("tables", row * self.table_width, own[: self.table_width])

    def write_entries(self, model: int | None, seat: int, entries: Sequence[int]) -> None:
        row = (0 if model is None else 1 + model) * self.seats + seat
        self._write("entries", row * TREE_ROWS, entries)

    def write_text(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        for page, start in zip(pages, range(0, len(tokens), PAGE_SIZE), strict=False):
            self._write("text", page * PAGE_SIZE, tokens[start : start + PAGE_SIZE])

    def write_index(self, history: int, tokens: Indices) -> None:
        self.index_lengths[history] = len(tokens)
        self._write("indices", history * SUFFIX_INDEX_TOKENS, tokens)

    def apply(self) -> None:
        """Enqueues the patches. The step before the last must have ended."""
        if not (patches := self._patches):
            return
        self._patches, counts = {}, [*map(len, patches.values())]
        *starts, words = accumulate(counts, initial=3 * len(counts))
        self._staging.reverse()
        if len(self._staging[0]) < 4 * words:
            self._staging[0] = self._device.pinned(8 * words)
        if self._uploaded_bytes < 4 * words:
            self._uploaded, self._uploaded_bytes = self._device.zeros(8 * words), 8 * words
        staged = self._staging[0][: 4 * words]
        records = np.array([[*patches], starts, counts], np.int32).T.ravel()
        np.concatenate([records, *patches.values()], out=staged.view(np.int32))
        self._device.upload(self._uploaded, staged)
        self._kernels.patch(self._address, self._uploaded, len(counts), self._device.stream)

    def _write(self, part: str, start: int, values: ArrayLike) -> None:
        self._patches[self._starts[part] + start] = np.asarray(values, np.int32)
