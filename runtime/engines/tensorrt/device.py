"""Drives a GPU through pycuda, in the primary context, which TensorRT and our kernels share."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_void_p
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from pycuda import driver

from specc.runtime.engines.cuda.device import Event, Work
from specc.runtime.engines.cuda.kernels import Kernels, checked_function
from specc.runtime.engines.cuda.requirements import refuse, require_gpu
from specc.runtime.system import Bytes


class Gpu:
    def __init__(self, index: int) -> None:
        driver.init()
        require_gpu(index, driver.Device.count())
        device = driver.Device(index)
        self.name: str = device.name()
        self.capability: tuple[int, int] = device.compute_capability()
        self._context = device.retain_primary_context()

    @contextmanager
    def current(self) -> Iterator[None]:
        self._context.push()
        try:
            yield
        finally:
            driver.Context.pop()

    def memory(self) -> tuple[int, int]:
        """Returns the free and the total bytes."""
        with self.current():
            free, total = driver.mem_get_info()
        return free, total


class PycudaDevice:
    def __init__(self, gpu: Gpu, kernels: Kernels) -> None:
        self.current = gpu.current
        function = partial(checked_function, kernels.library)
        self._begin_capture = function("specc_begin_capture", c_void_p)
        self._end_capture = function("specc_end_capture", c_void_p, c_void_p)
        self._launch_graph = function("specc_launch_graph", c_void_p, c_void_p)
        self._destroy_graph = function("specc_destroy_graph", c_void_p)

        # pycuda frees memory only inside its context, whichever thread drops the device.
        self._held: list[Any] = []
        self._graphs = ExitStack()
        weakref.finalize(self, _release, gpu, self._graphs, self._held).atexit = False
        with gpu.current():
            self.hold(driver.Stream())
        self.stream: int = self._stream.handle

    @property
    def _stream(self) -> Any:
        return self._held[0]

    def hold(self, resource: Any) -> Any:
        """Keeps a resource alive as long as the device. The newest is released first."""
        self._held.append(resource)
        return resource

    def zeros(self, size: int) -> int:
        try:
            address = int(self.hold(driver.mem_alloc(size)))
        except driver.MemoryError as error:
            raise refuse("the GPU ran out of memory", "free some of it") from error
        driver.memset_d8_async(address, 0, size, self._stream)
        return address

    def pinned(self, size: int) -> Bytes:
        mapped = driver.host_alloc_flags.DEVICEMAP
        memory: Bytes = self.hold(driver.pagelocked_empty(size, np.uint8, mem_flags=mapped))
        return memory

    def upload(self, address: int, pinned: Bytes) -> None:
        driver.memcpy_htod_async(address, pinned, self._stream)

    def download(self, pinned: Bytes, address: int) -> None:
        driver.memcpy_dtoh_async(pinned, address, self._stream)

    def array(self, address: int, shape: tuple[int, ...], dtype: str = "uint8") -> object:
        typestr = np.dtype(dtype).str
        interface = {"version": 2, "data": (address, False), "shape": shape, "typestr": typestr}
        return SimpleNamespace(__cuda_array_interface__=interface)

    def capture(self, work: Work) -> Work:
        graph = c_void_p()
        self._begin_capture(self.stream)
        try:
            work()
        finally:
            self._end_capture(self.stream, byref(graph))
        self._graphs.callback(self._destroy_graph, graph)
        return partial(self._launch_graph, graph, self.stream)

    def event(self) -> Event:
        # Only the device may own it, so that it is freed inside its context.
        self.hold(driver.Event(driver.event_flags.DISABLE_TIMING))
        held, place = self._held, len(self._held) - 1
        return Event(lambda: held[place].record(held[0]), lambda: held[place].synchronize())

    def wait(self) -> None:
        self._stream.synchronize()


def _release(gpu: Gpu, graphs: ExitStack, held: list[Any]) -> None:
    with gpu.current():
        graphs.close()
        while held:
            held.pop()
