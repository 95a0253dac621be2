"""The interface through which the CUDA engine uses a GPU. torch and pycuda each implement it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from specc.runtime.system import Bytes

Work = Callable[[], object]  # Calling it enqueues launches on the device's stream.


class Event(NamedTuple):
    record: Work  # It marks the end of the work that is in the stream now.
    wait: Work  # It waits for the marked work. What came after that may still be running.


class Device(Protocol):
    """One CUDA stream. Call its methods inside `current`. Its memory lasts as long as it does."""

    stream: int

    def current(self) -> AbstractContextManager[object]:
        """Makes it this thread's device."""

    def zeros(self, size: int) -> int:
        """Allocates zeroed device memory, and returns its address."""

    def pinned(self, size: int) -> Bytes:
        """Allocates host memory that kernels can reach at the same address."""

    def upload(self, address: int, pinned: Bytes) -> None: ...

    def download(self, pinned: Bytes, address: int) -> None: ...

    def array(self, address: int, shape: tuple[int, ...], dtype: str = "uint8") -> object:
        """Returns device memory in a form that `torch.as_tensor` takes without a copy."""

    def capture(self, work: Work) -> Work:
        """Records the work as a CUDA graph, without running it."""

    def event(self) -> Event: ...

    def wait(self) -> None: ...


def pinned_array(device: Device, dtype: DTypeLike, *shape: int) -> np.ndarray:
    return device.pinned(prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
