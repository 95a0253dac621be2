"""A CUDA graph has fixed shapes, so each call is padded to one of a few sizes, its *bucket*."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from specc.runtime.bundle.contract import INDICES, Sizes, TensorSpec, state_sizes
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.limits import MAX_CACHE_TOKENS, MAX_ROWS, SMALL_CALLS, CallLimits
from specc.runtime.options import pages_for
from specc.runtime.system import Bytes, allocate

_ALIGNMENT = 256  # TensorRT needs its tensors aligned to this many bytes.
_ROW_STEP = 256  # From about this many rows on, a padding row costs as much as a real one.


class Bucket(NamedTuple):
    rows: int
    scored: int
    sequences: int

    @classmethod
    def largest(cls, limits: CallLimits) -> "Bucket":
        return cls(limits.rows, limits.rows, limits.sequences)


class Bindings(NamedTuple):
    """The shape and the device address of every tensor in the contract, for one bucket."""

    bucket: Bucket
    shapes: dict[str, tuple[int, ...]]
    addresses: dict[str, int]


class Capacity(NamedTuple):
    """The largest cache, context and call that an engine is built for."""

    pages: int
    context_length: int = MAX_CACHE_TOKENS
    limits: CallLimits = SMALL_CALLS
    vocab_size: int = 0  # This is the target's, even in a drafter's engine.

    @classmethod
    def of(cls, bundle: Bundle, model: ModelEntry, pages: int, plan: MemoryPlan) -> "Capacity":
        target = bundle.manifest.target
        if model.contract.borrowed:  # It reads the target's cache, through the target's pages.
            model, pages = target, plan.cache.pages(target.context_length)
        return cls(pages, model.context_length, plan.limits_of(model), target.vocab_size)

    @property
    def table_width(self) -> int:
        return min(self.pages, pages_for(self.context_length + MAX_ROWS))

    def bucket_for(self, batch: Batch) -> Bucket:
        return self.bucket(len(batch.slots), len(batch.logit_rows), len(batch.prefix_lens))

    def bucket(self, rows: int, scored: int, sequences: int) -> Bucket:
        if rows > self.limits.rows or sequences > self.limits.sequences:
            raise ValueError(f"{rows} rows of {sequences} sequences are too many for one call")
        rows = self.padded_rows(rows)
        scored = 1 if scored <= 1 else min(rows, max(power_of_two(scored), _ROW_STEP))
        return Bucket(rows, scored, power_of_two(sequences))

    def padded_rows(self, rows: int) -> int:
        padded = power_of_two(rows) if rows < _ROW_STEP else -(-rows // _ROW_STEP) * _ROW_STEP
        return min(padded, self.limits.rows)

    def sizes(self, bucket: Bucket) -> Sizes:
        return {
            "rows": bucket.rows,
            "logit_rows": bucket.scored,
            "feature_rows": bucket.rows,
            "given_rows": 1 + bucket.rows,
            "mask_words": max(bucket.rows, MAX_ROWS) // 32,
            "sequences": bucket.sequences,
            "sequences_plus_one": bucket.sequences + 1,
            "table_width": self.table_width,
            "moves": self.limits.rows,
            "updates": bucket.rows + MAX_ROWS,  # Each entry of the tail may be replayed too.
            **state_sizes(self.pages),
        }


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def input_offsets(indices: Mapping[str, TensorSpec], sizes: Sizes) -> tuple[dict[str, int], int]:
    """Returns each input's offset in the one buffer that a call uploads, and that buffer's size.

    Inputs with a row for each sequence come first, so they stay in place while a tree grows.
    """
    indices = dict(sorted(indices.items(), key=lambda item: "sequences" not in item[1].shape))
    aligned = (-(-spec.nbytes(sizes) // _ALIGNMENT) * _ALIGNMENT for spec in indices.values())
    *offsets, size = accumulate(aligned, initial=0)
    return dict(zip(indices, offsets, strict=True)), size


class StagedInputs:
    """A bucket's inputs, as views of a host buffer. At first, all rows are padding."""

    def __init__(self, indices: Mapping[str, TensorSpec], sizes: Sizes, buffer: Bytes) -> None:
        self.offsets, size = input_offsets(indices, sizes)
        self.buffer = buffer[:size]
        self.views: dict[str, Any] = {}
        for name, spec in indices.items():
            self.views[name] = np.ndarray(
                spec.resolve(sizes), spec.dtype, buffer, self.offsets[name]
            )
            self.views[name][:] = spec.padding
        self._padding = self.buffer.copy()

    def fill(self, batch: Batch) -> None:
        self.buffer[:] = self._padding
        self.views["row_starts"][:] = batch.row_starts[-1]  # Padding sequences have no rows.
        for name, view in self.views.items():
            indices = batch.index(name)
            view[tuple(map(slice, indices.shape))] = indices


def padded(batch: Batch, pages: int) -> Batch:
    """Returns the batch padded to its bucket, as the engine would upload it."""
    capacity = Capacity(pages)
    sizes = capacity.sizes(capacity.bucket_for(batch))
    staged = StagedInputs(INDICES, sizes, allocate(input_offsets(INDICES, sizes)[1]))
    staged.fill(batch)
    return Batch(**staged.views)
