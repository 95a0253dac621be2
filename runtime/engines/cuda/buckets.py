"""A CUDA graph has fixed shapes, so each call is padded with dead rows to one of a few sizes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from specc.runtime.bundle.contract import INDICES, Sizes, TensorSpec, state_sizes
from specc.runtime.engines.base import Batch
from specc.runtime.limits import MAX_ROWS, MAX_SEQUENCES
from specc.runtime.system import Bytes, allocate

_ALIGNMENT = 256  # TensorRT's


class Bucket(NamedTuple):
    rows: int
    scored: int
    sequences: int

    @classmethod
    def holding(cls, batch: Batch) -> "Bucket":
        rows, sequences = len(batch.slots), len(batch.prefix_lens)
        if rows > MAX_ROWS or sequences > MAX_SEQUENCES:
            raise ValueError(f"{rows} rows of {sequences} sequences are too many for one call")
        rows = min(_power_of_two(rows), MAX_ROWS)
        return cls(rows, 1 if len(batch.logit_rows) <= 1 else rows, _power_of_two(sequences))

    def sizes(self, pages: int) -> Sizes:
        return {
            "rows": self.rows,
            "logit_rows": self.scored,
            "feature_rows": self.rows,
            "mask_words": MAX_ROWS // 32,
            "sequences": self.sequences,
            "sequences_plus_one": self.sequences + 1,
            "table_width": pages,
            "moves": MAX_ROWS,
            **state_sizes(pages),
        }


LARGEST = Bucket(MAX_ROWS, MAX_ROWS, MAX_SEQUENCES)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def input_offsets(indices: Mapping[str, TensorSpec], sizes: Sizes) -> tuple[dict[str, int], int]:
    """Each index's place in a buffer that one copy uploads, and that buffer's size."""
    aligned = (-(-spec.nbytes(sizes) // _ALIGNMENT) * _ALIGNMENT for spec in indices.values())
    *offsets, size = accumulate(aligned, initial=0)
    return dict(zip(indices, offsets, strict=True)), size


class StagedInputs:
    """A bucket's inputs, as views of a host buffer. It starts with nothing but dead rows."""

    def __init__(self, indices: Mapping[str, TensorSpec], sizes: Sizes, buffer: Bytes) -> None:
        self.offsets, size = input_offsets(indices, sizes)
        self.buffer = buffer[:size]
        self.views: dict[str, Any] = {}
        for name, spec in indices.items():
            self.views[name] = np.ndarray(
                spec.resolve(sizes), spec.dtype, buffer, self.offsets[name]
            )
            self.views[name][:] = spec.padding
        self._dead = self.buffer.copy()

    def fill(self, batch: Batch) -> None:
        self.buffer[:] = self._dead
        self.views["row_starts"][:] = batch.row_starts[-1]  # spare sequences have no rows
        for name, view in self.views.items():
            indices = batch.index(name)
            view[tuple(map(slice, indices.shape))] = indices


def padded(batch: Batch, pages: int) -> Batch:
    """As the engine would upload it."""
    sizes = Bucket.holding(batch).sizes(pages)
    staged = StagedInputs(INDICES, sizes, allocate(input_offsets(INDICES, sizes)[1]))
    staged.fill(batch)
    return Batch(**staged.views)
