"""What rank 0 tells the others: plain integers, so that nothing is unpickled."""

from dataclasses import fields
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from specc.runtime.engines.base import Batch
from specc.runtime.engines.distributed.completion import complete

_OPEN, _RUN = range(2)
_FIELDS = [field.name for field in fields(Batch)]
_HEADER = 2 + 2 * len(_FIELDS)  # the kind, its number, and each field's rows and columns


class Open(NamedTuple):
    pages: int


class Run(NamedTuple):
    engine: int  # counted as they were opened
    batch: Batch


def send(command: Open | Run, group: Any) -> None:
    header = torch.zeros(_HEADER, dtype=torch.int32)
    if isinstance(command, Open):
        header[:2] = torch.tensor([_OPEN, command.pages])
        _broadcast(header, group)
        return
    arrays = [getattr(command.batch, name) for name in _FIELDS]
    sizes = [size for array in arrays for size in (*array.shape, 0)[:2]]
    header[:] = torch.tensor([_RUN, command.engine, *sizes])
    _broadcast(header, group)
    _broadcast(torch.from_numpy(np.concatenate(arrays, axis=None)), group)


def receive(group: Any) -> Open | Run:
    header = torch.empty(_HEADER, dtype=torch.int32)
    _broadcast(header, group)
    kind, number, *sizes = header.tolist()
    if kind == _OPEN:
        return Open(number)
    pairs = zip(sizes[::2], sizes[1::2], strict=True)
    shapes = [(rows, columns) if columns else (rows,) for rows, columns in pairs]
    lengths = list(map(prod, shapes))
    indices = torch.empty(sum(lengths), dtype=torch.int32)
    _broadcast(indices, group)
    parts = zip(_FIELDS, indices.split_with_sizes(lengths), shapes, strict=True)
    return Run(number, Batch(**{name: part.numpy().reshape(shape) for name, part, shape in parts}))


def _broadcast(tensor: torch.Tensor, group: Any) -> None:
    complete(distributed.broadcast(tensor, 0, group, async_op=True))
