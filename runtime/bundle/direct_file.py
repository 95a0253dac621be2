"""Reads a file straight from the disk, leaving nothing in the page cache."""

import mmap
import os
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from specc.runtime.bundle.manifest import damaged

Bytes = NDArray[np.uint8]
_BLOCK = 4096  # offsets, sizes and addresses must be multiples of it, as a bundle's tensors are
_CHUNK = 8 << 20


def aligned_buffer(size: int) -> Bytes:
    memory = mmap.mmap(-1, size + -size % _BLOCK or _BLOCK, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a hint that only Linux takes
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class DirectFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor, self._direct = os.open(path, os.O_RDONLY | os.O_DIRECT), True
        except OSError:  # the file system lacks it
            self._descriptor, self._direct = os.open(path, os.O_RDONLY), False
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._size = os.fstat(self._descriptor).st_size

    def read(self, extent: range, buffer: Bytes | None = None) -> Bytes:
        """Into the start of an `aligned_buffer`, which it may fill up to a whole block."""
        size = len(extent)
        buffer = aligned_buffer(size) if buffer is None else buffer
        blocks, done = buffer.data[: size + -size % _BLOCK], 0
        while done < size:
            if not (count := os.preadv(self._descriptor, [blocks[done:]], extent.start + done)):
                raise damaged(self._path, "was cut short while in use")
            done += count
        if not self._direct:
            os.posix_fadvise(self._descriptor, extent.start, done, os.POSIX_FADV_DONTNEED)
        return buffer[:size]

    def checksum(self) -> str:
        digest, buffer = xxhash.xxh3_64(), aligned_buffer(_CHUNK)
        for start in range(0, self._size, _CHUNK):
            digest.update(self.read(range(start, min(start + _CHUNK, self._size)), buffer).data)
        return digest.hexdigest()
