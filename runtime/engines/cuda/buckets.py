"""A CUDA graph has fixed shapes, so each call is padded with dead rows to one of a few sizes."""

from dataclasses import fields
from math import prod
from typing import NamedTuple

from specc.runtime.engines.base import Batch, Indices
from specc.runtime.limits import MAX_ROWS, MAX_SEQUENCES

_ALIGNMENT = 256 // 4  # TensorRT's, in indices
_PADDING = {"slots": -1, "page_table": -1, "moves": -1}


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

    def shapes(self, table_width: int) -> dict[str, tuple[int, ...]]:
        return {
            "input_ids": (self.rows,),
            "positions": (self.rows,),
            "slots": (self.rows,),
            "tree_mask": (self.rows, MAX_ROWS // 32),
            "row_starts": (self.sequences + 1,),
            "prefix_lens": (self.sequences,),
            "page_table": (self.sequences, table_width),
            "logit_rows": (self.scored,),
            "moves": (MAX_ROWS, 2),
        }


LARGEST = Bucket(MAX_ROWS, MAX_ROWS, MAX_SEQUENCES)


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class InputLayout:
    """Where a bucket's inputs lie in one buffer of indices, so that one copy uploads them all."""

    def __init__(self, bucket: Bucket, table_width: int) -> None:
        self.shapes = bucket.shapes(table_width)
        self.offsets, self.size = {}, 0
        for name, shape in self.shapes.items():
            self.offsets[name] = self.size
            self.size += -(-prod(shape) // _ALIGNMENT) * _ALIGNMENT


class StagedInputs:
    """A layout's views of a host buffer. It starts with nothing but dead rows."""

    def __init__(self, layout: InputLayout, buffer: Indices) -> None:
        self.buffer = buffer[: layout.size]
        self.buffer[:] = 0
        views = {
            name: self.buffer[layout.offsets[name] :][: prod(shape)].reshape(shape)
            for name, shape in layout.shapes.items()
        }
        for name, padding in _PADDING.items():
            views[name][:] = padding
        self.batch = Batch(**views)
        self._dead = self.buffer.copy()

    def fill(self, batch: Batch) -> None:
        self.buffer[:] = self._dead
        self.batch.row_starts[:] = batch.row_starts[-1]  # spare sequences have no rows
        for field in fields(Batch):
            indices = getattr(batch, field.name)
            getattr(self.batch, field.name)[tuple(map(slice, indices.shape))] = indices
