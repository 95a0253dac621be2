"""The GPU engine with the host as its device, so that all but CUDA itself runs without a GPU.

The device is as late as CUDA may be. Launches, copies and torch's operations only join a queue,
which runs only as far as a wait needs. A capture keeps them, with the arguments of that moment.
"""

import ctypes
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from math import prod

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.device import Event
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.engines.torch.graphed import decoder_forward
from specc.runtime.engines.torch.weights import load_decoder
from specc.runtime.options import UNSHARED

_Action = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Stream = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _Action, _Action)


class CaptureError(AssertionError):
    """CUDA forbids this during a capture. The engine must not mistake it for a reason to go on."""


class Launch:
    """A kernel's launch, which the library has wrapped up with its arguments."""

    def __init__(self, command, run, free):
        self._run = partial(run, command)
        weakref.finalize(self, free, command).atexit = False

    def __call__(self):
        self._run()


class _LateTorch(TorchDispatchMode):
    """Queues each operation. Its result is allocated at once, and holds NaN until it has run."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        run, name = partial(func, *args, **(kwargs or {})), func.__name__
        is_meta = any(getattr(own, "is_meta", False) for own in tree_leaves(args))
        if is_meta or func.is_view or name.startswith(("_unsafe_view", "lift_fresh")):
            return run()
        if torch.Tag.data_dependent_output in func.tags or name.startswith("nonzero"):
            self._device.wait()
            return run()
        if func._schema.is_mutable:
            self._device.enqueue(run)
            return args[0]
        if "empty" in name:
            return self._device.hold(_spoilt(run()))
        shapes, options = tree_map_only(torch.Tensor, lambda own: own.to("meta"), (args, kwargs))
        options = options | {"device": "meta"} if "device" in (options or {}) else options or {}
        blank = partial(torch.empty_like, device="cpu")
        results = tree_map_only(torch.Tensor, lambda t: _spoilt(blank(t)), func(*shapes, **options))

        def compute():
            for result, value in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                result.copy_(value)

        self._device.enqueue(compute)
        return results


def _spoilt(tensor):
    tensor.untyped_storage().fill_(0xFF)
    return tensor


class HostDevice:
    def __init__(self):
        self.memory, self.queue, self.graphs = [], deque(), []
        self._done = []  # They hold temporary tensors, which the rest of the queue may read.
        self._capturing = None
        self._stream = _Stream(lambda *command: self.enqueue(Launch(*command)))
        self.stream = ctypes.cast(self._stream, ctypes.c_void_p).value

    @contextmanager
    def current(self):
        with _LateTorch(self):
            yield

    def enqueue(self, command):
        (self.queue if self._capturing is None else self._capturing).append(command)

    def hold(self, tensor):
        """Keeps a temporary tensor as long as the queue or the graph, as torch's allocator does."""
        self.enqueue(partial(id, tensor))
        return tensor

    def zeros(self, size):
        self._forbid_in_capture("allocate memory")
        self.memory.append(np.full(size, 0xFF, np.uint8))
        self.enqueue(partial(self.memory[-1].fill, 0))
        return self.memory[-1].ctypes.data

    def pinned(self, size):
        self._forbid_in_capture("allocate pinned memory")
        return np.full(size, 0xFF, np.uint8)

    def upload(self, address, pinned):
        self.enqueue(lambda: ctypes.memmove(address, pinned.ctypes.data, pinned.size))

    def download(self, pinned, address):
        self.enqueue(lambda: ctypes.memmove(pinned.ctypes.data, address, pinned.size))

    def view(self, address, shape, dtype):
        memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def array(self, address, shape, dtype="uint8"):
        return self.view(address, shape, getattr(torch, dtype))

    def capture(self, work):
        self._forbid_in_capture("begin another capture")
        self._capturing = graph = []
        try:
            work()
        finally:
            self._capturing = None
        self.graphs.append(graph)
        return partial(self._replay, graph)

    def event(self):
        marks = []  # Only the last counts, and it leaves the list once the queue has passed it.

        def record():
            self._forbid_in_capture("record an event that the host waits for")
            marks[:] = [mark := object()]
            self.enqueue(lambda: mark in marks and marks.clear())

        return Event(record, partial(self._run_while, marks))

    def wait(self):
        self._run_while(self.queue)

    def _run_while(self, remaining):
        self._forbid_in_capture("wait for the device")
        with _disable_current_modes():
            while remaining:
                self._done.append(self.queue.popleft())
                self._done[-1]()
        if not self.queue:
            self._done.clear()

    def _replay(self, graph):
        self._forbid_in_capture("launch a graph")
        self.queue += graph

    def _forbid_in_capture(self, action):
        if self._capturing is not None:
            raise CaptureError(f"cannot {action} during a capture")


class LazyEngine(GraphEngine):
    """It captures each bucket only when a call needs it, which saves the tests much time."""

    def _warm_up(self):
        self.device.wait()


class HostGpuBackend:
    description, cpu = "the stand-in", None

    def __init__(self, library, cache=UNSHARED):
        self.device, self.kernels, self.plan = HostDevice(), Kernels(library), MemoryPlan(cache)

    def open(self, bundle, model, pages):
        capacity = Capacity.of(bundle, model, pages, self.plan)
        return LazyEngine(self.device, self.kernels, model, capacity, self.forward(bundle, model))

    def forward(self, bundle, model):
        part = load_decoder(bundle, model, torch.device("cpu"))
        return partial(decoder_forward, part, model, self.device, self.kernels)
