"""The GPU engine with the host as its device, so that all but CUDA itself runs without a GPU."""

import ctypes
from contextlib import nullcontext
from math import prod

import numpy as np
import torch

from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.engines.torch.graphed import DecoderForward
from specc.runtime.engines.torch.weights import load_decoder


class HostDevice:
    stream = 0
    current = nullcontext

    def __init__(self):
        self.memory = []

    def zeros(self, size):
        self.memory.append(np.zeros(size, np.uint8))
        return self.memory[-1].ctypes.data

    def pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    def upload(self, address, pinned):
        ctypes.memmove(address, pinned.ctypes.data, pinned.size)

    def download(self, pinned, address):
        ctypes.memmove(pinned.ctypes.data, address, pinned.size)

    def view(self, address, shape, dtype):
        memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).view(shape)

    def array(self, address, shape, dtype="uint8"):
        return self.view(address, shape, getattr(torch, dtype))

    def capture(self, work):
        return work

    def wait(self):
        pass


class HostGpuBackend:
    description, cpu, plan = "the stand-in", None, MemoryPlan()

    def __init__(self, library):
        self.device, self._kernels = HostDevice(), Kernels(library)

    def open(self, bundle, model, pages):
        part = load_decoder(bundle, model, torch.device("cpu"))
        forward = DecoderForward(part, model, self.device, self._kernels)
        return GraphEngine(
            self.device, self._kernels, model, Capacity.of(bundle, model, pages, self.plan), forward
        )
