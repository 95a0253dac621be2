"""Keeps the experts that are used most in memory, and reads the others when a pass needs them."""

from collections import Counter
from typing import NamedTuple

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.system import BLOCK, Bytes, allocate, release

_HALF_LIFE = 256  # After this many passes, a use of an expert counts half.


class _Matrix(NamedTuple):
    tensor: str
    extent: range  # The bytes of one expert, within that tensor.


class ExpertCache:
    """Each tensor keeps its whole address range, of which only the cached parts take memory."""

    def __init__(self, bundle: Bundle, model: ModelEntry, capacity: int) -> None:
        self._file = bundle.direct_files[model.weights]
        self._tensors = model.expert_tensors
        self._room = capacity
        self.buffers: dict[str, Bytes] = {}
        self._matrices: dict[int, _Matrix] = {}  # The key is the matrix's address.
        for name, tensor in self._tensors.items():
            self.buffers[name] = buffer = allocate(len(tensor.extent), huge_pages=False)
            size = len(tensor.extent) // model.architecture.experts.count
            for start in range(0, len(tensor.extent), size):
                self._matrices[buffer.ctypes.data + start] = _Matrix(
                    name, range(start, start + size)
                )
        self._cached: set[int] = set()
        self._uses: Counter[int] = Counter()
        self._in_use: set[int] = set()  # The matmul that is about to run needs these.
        self._tensor, self._passes = "", 0

    def use_address(self, address: int) -> None:
        if (matrix := self._matrices.get(address)) is None:
            return
        if matrix.tensor != self._tensor:
            self._tensor, self._in_use = matrix.tensor, set()
        self._in_use.add(address)
        self._uses[address] += 1
        if address not in self._cached:
            while self._room < len(matrix.extent):
                self._evict(min(self._cached - self._in_use, key=self._uses.__getitem__))
            self._read(matrix)
            self._cached.add(address)
            self._room -= len(matrix.extent)

    def end_pass(self) -> None:
        self._passes += 1
        if self._passes % _HALF_LIFE == 0:
            self._uses = Counter({address: uses // 2 for address, uses in self._uses.items()})

    def _read(self, matrix: _Matrix) -> None:
        start, offset = matrix.extent.start // BLOCK * BLOCK, self._tensors[matrix.tensor].offset
        extent = range(offset + start, offset + matrix.extent.stop)
        self._file.read(extent, self.buffers[matrix.tensor][start:])

    def _evict(self, address: int) -> None:
        tensor, extent = self._matrices[address]
        release(self.buffers[tensor], extent)
        self._cached.remove(address)
        self._room += len(extent)
