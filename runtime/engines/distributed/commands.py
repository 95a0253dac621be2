"""The commands that rank 0 sends to the others. They are plain integers, and never pickled."""

from itertools import accumulate, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import distributed

from specc.runtime.bundle.contract import INDEX, Contract
from specc.runtime.engines.base import Batch
from specc.runtime.engines.scores import Indices

_OPEN, _RUN = range(2)


class Open(NamedTuple):
    pages: int


class Run(NamedTuple):
    engine: int  # Engines are numbered in the order in which they were opened.
    batch: Batch


class Channel:
    """A header holds the command's kind, its number, and the shape of each index that follows."""

    def __init__(self, contract: Contract, group: Any) -> None:
        self._indices = contract.of_kind(INDEX)
        self._header_length = 2 + sum(len(spec.shape) for spec in self._indices.values())
        self._group = group

    def send(self, command: Open | Run) -> list[Any]:
        """Returns the transfers to wait for. Each rank gets its own, so a busy one delays none."""
        if isinstance(command, Open):
            return self._send(np.pad([_OPEN, command.pages], (0, self._header_length - 2)))
        arrays = [command.batch.index(name) for name in self._indices]
        header = [_RUN, command.engine, *(size for array in arrays for size in array.shape)]
        return self._send(header) + self._send(np.concatenate(arrays, axis=None))

    def receive(self) -> Open | Run:
        sizes = iter(self._receive(self._header_length).tolist())
        kind, number = islice(sizes, 2)
        if kind == _OPEN:
            return Open(number)
        shapes = [tuple(islice(sizes, len(spec.shape))) for spec in self._indices.values()]
        *ends, length = accumulate(map(prod, shapes))
        parts = map(np.reshape, np.split(self._receive(length), ends), shapes)
        indices: dict[str, Any] = dict(zip(self._indices, parts, strict=True))
        return Run(number, Batch(**indices))

    def _send(self, values: ArrayLike) -> list[Any]:
        tensor, ranks = torch.from_numpy(np.array(values, np.int32)), distributed.get_world_size()
        return [distributed.isend(tensor, rank, self._group) for rank in range(1, ranks)]

    def _receive(self, length: int) -> Indices:
        array = np.empty(length, np.int32)
        distributed.recv(torch.from_numpy(array), 0, self._group)
        return array
