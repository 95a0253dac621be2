"""Loads the native CPU library, and chooses its instruction set and its number of threads."""

import ctypes
import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from specc.runtime.bundle.watching import NATIVE_LIBRARY
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_THREADS
from specc.runtime.system import usable_cores

_WeightsHook = ctypes.CFUNCTYPE(c_bool, c_void_p)

_SIGNATURES = {
    "specc_instruction_set": (c_char_p, [c_size_t]),
    "specc_kernels": (c_void_p, [c_char_p]),
    "specc_set_weights_hook": (None, [c_void_p]),
    "specc_top_k": (
        c_bool,
        [c_void_p, c_int, c_void_p, c_int64, c_int64, c_int64, c_int, c_void_p],
    ),
    "specc_read_memory": (None, [c_void_p, c_int, c_void_p, c_size_t, c_int]),
    "specc_spin_multiplies": (c_int64, [c_void_p, c_int, c_int64]),
}


def installed_library() -> str:
    spec = importlib.util.find_spec(NATIVE_LIBRARY)
    if spec is None or spec.origin is None:
        raise SpeccError("specc's native library is missing; install the package again with pip")
    return spec.origin


def checked_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if type(threads) is not int or not 1 <= threads <= MAX_THREADS:
        raise SpeccError(f"threads must be from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


class Cpu:
    """The native library, with one choice of instruction set and threads."""

    def __init__(
        self,
        threads: int | None = None,
        instruction_set: str | None = None,
        library_path: str | None = None,
    ) -> None:
        self.threads = checked_threads(threads)
        self.library_path = library_path or installed_library()
        self._library = ctypes.CDLL(self.library_path)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments

        names = takewhile(bool, map(self._library.specc_instruction_set, count()))
        self.instruction_sets: list[str] = [name.decode() for name in names]  # The default first.
        self.instruction_set = (
            instruction_set or os.environ.get("SPECC_INSTRUCTION_SET") or self.instruction_sets[0]
        )
        if self.instruction_set not in self.instruction_sets:
            raise SpeccError(
                f"this processor has no {self.instruction_set!r} kernels; "
                f"set SPECC_INSTRUCTION_SET to one of {', '.join(self.instruction_sets)}"
            )
        self._kernels = self._library.specc_kernels(self.instruction_set.encode())
        if not self._kernels:
            raise SpeccError("the system refuses this process AMX; unset SPECC_INSTRUCTION_SET")

    @contextmanager
    def before_each_matmul(self, bring: Callable[[int], None]) -> Iterator[None]:
        """Makes this thread's sessions call `bring` with the weights' address before a matmul."""
        errors = []

        def hook(address: int) -> bool:
            try:
                bring(address)
            except BaseException as error:  # An exception cannot pass through native code.
                errors.append(error)
            return not errors

        callback = _WeightsHook(hook)
        self._library.specc_set_weights_hook(callback)
        try:
            yield
        finally:
            self._library.specc_set_weights_hook(None)
            if errors:
                raise errors[0]

    def top_k(
        self, logits: NDArray[np.float32], k: int, size: int
    ) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.float32]]:
        """Returns the top k of each row's first `size` tokens, their logits and probabilities."""
        logits = np.ascontiguousarray(logits, np.float32)
        rows, stride = logits.shape
        best, source = np.empty((3, rows, k), np.float32), (logits.ctypes.data, rows, size, stride)
        if not self._library.specc_top_k(self._kernels, self.threads, *source, k, best.ctypes.data):
            raise ValueError(f"cannot take the top {k} of {size} logits in rows of {stride}")
        return best[0].view(np.int32), best[1], best[2]

    def read_memory(self, data: NDArray[np.uint8], streams: int) -> None:
        """Reads `data` once, to measure bandwidth. Each thread reads `streams` places in turn."""
        self._library.specc_read_memory(
            self._kernels, self.threads, data.ctypes.data, data.size, streams
        )

    def spin_multiplies(self) -> int:
        """Runs only int8 multiplies for a moment, and returns how many it has done."""
        return int(self._library.specc_spin_multiplies(self._kernels, self.threads, 128))
