"""What rank 0 tells the others: plain integers, so that nothing is unpickled."""

from itertools import accumulate, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import distributed

from specc.runtime.bundle.contract import INDEX, Contract
from specc.runtime.engines.base import Batch, Indices
from specc.runtime.engines.distributed.completion import complete

_OPEN, _RUN = range(2)


class Open(NamedTuple):
    pages: int


class Run(NamedTuple):
    engine: int  # counted as they were opened
    batch: Batch


class Channel:
    """A header holds the command's kind, its number, and the shape of each index that follows."""

    def __init__(self, contract: Contract, group: Any) -> None:
        self._indices = contract.of_kind(INDEX)
        self._header_length = 2 + sum(len(spec.shape) for spec in self._indices.values())
        self._group = group

    def send(self, command: Open | Run) -> None:
        if isinstance(command, Open):
            self._broadcast(np.pad([_OPEN, command.pages], (0, self._header_length - 2)))
            return
        arrays = [command.batch.index(name) for name in self._indices]
        self._broadcast([_RUN, command.engine, *(size for a in arrays for size in a.shape)])
        self._broadcast(np.concatenate(arrays, axis=None))

    def receive(self) -> Open | Run:
        sizes = iter(self._broadcast(np.zeros(self._header_length)).tolist())
        kind, number = islice(sizes, 2)
        if kind == _OPEN:
            return Open(number)
        shapes = [tuple(islice(sizes, len(spec.shape))) for spec in self._indices.values()]
        *ends, length = accumulate(map(prod, shapes))
        parts = map(np.reshape, np.split(self._broadcast(np.zeros(length)), ends), shapes)
        indices: dict[str, Any] = dict(zip(self._indices, parts, strict=True))
        return Run(number, Batch(**indices))

    def _broadcast(self, values: ArrayLike) -> Indices:
        """Returns rank 0's values."""
        array = np.array(values, np.int32)
        complete(distributed.broadcast(torch.from_numpy(array), 0, self._group, async_op=True))
        return array
