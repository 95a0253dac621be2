"""Runs the CUDA kernels on NumPy arrays: on a GPU, or on the host through the stand-in.

It imports no torch until it must, since the sanitised process imports it too.
"""

import ctypes
import multiprocessing
import platform
import subprocess
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from specc.plugins_cuda import compiling
from specc.runtime.engines.cuda import build
from specc.runtime.engines.cuda.kernels import (
    CANDIDATE,
    DeviceLogits,
    DeviceTensor,
    Draws,
    Kernels,
    MatmulShape,
    Node,
    RowCopy,
    ShapeCall,
)
from support import once

STAND_IN = Path(__file__).parents[2] / "plugins_cuda" / "host"
_SANITISED = ("-O1", "-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all")


def build_on_stand_in(folder, *flags, sources=None):
    flags = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", *flags]
    flags += ["-Wall", "-Werror", "-fvisibility=hidden", f"-I{STAND_IN}", f"-I{compiling.SOURCES}"]
    flags += ["-mf16c"] if platform.machine() == "x86_64" else []

    def compile_one(source):
        output = folder / f"{source.stem}.o"
        subprocess.run(["g++", *flags, "-c", "-xc++", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, sources or compiling.source_files()))
    subprocess.run(["g++", *flags, "-shared", *objects, "-o", folder / "kernels.so"], check=True)
    return folder / "kernels.so"


def stand_in_library():
    return once.built("stand-in", lambda folder: build_on_stand_in(folder, "-O1")) / "kernels.so"


def sanitised_library():
    return once.built("sanitised", lambda own: build_on_stand_in(own, *_SANITISED)) / "kernels.so"


@contextmanager
def sanitised_process():
    """Gives run(function, *arguments). AddressSanitizer must be a process's first library."""
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", f"{runtime} libstdc++.so.6")
            options = "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
            patch.setenv("ASAN_OPTIONS", options)
            pool.submit(int).result()
        yield lambda *arguments: pool.submit(*arguments).result()


class HostMemory:
    """Each array is an allocation of its own, so AddressSanitizer knows its ends."""

    def __init__(self):
        self.arrays = {}

    def put(self, array):
        array = np.array(array, order="C")
        self.arrays[array.ctypes.data] = array
        return array.ctypes.data

    def get(self, address):
        return self.arrays[address]


class GpuMemory:
    def __init__(self):
        self.arrays = {}

    def put(self, array):
        import torch

        array = np.array(array, order="C")
        tensor = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy()).cuda()
        self.arrays[tensor.data_ptr()] = tensor, array
        return tensor.data_ptr()

    def get(self, address):
        tensor, array = self.arrays[address]
        return tensor.cpu().numpy().view(array.dtype).reshape(array.shape)


def on_host(library, multiprocessors, job, *arguments):
    kernels = Kernels(library)
    ctypes.c_int.in_dll(kernels.library, "specc_multiprocessors").value = multiprocessors
    return job(kernels, HostMemory(), *arguments)


def on_gpu(job, *arguments):
    return job(Kernels(build.kernel_library()), GpuMemory(), *arguments)


def half_type(array):
    return ["float16", "bfloat16"].index(array.dtype.name)


def run_node(kernels, memory, name, inputs, attributes, states=(), tile=None):
    """Returns the output, and the inputs at the places in `states`. An input may be None.

    The output and the workspace start as NaN. `tile` is a matmul's shape and its tile.
    """
    omitted = sum(1 << place for place, array in enumerate(inputs) if array is None)
    omitted |= -1 << len(inputs)
    tensors = {
        place: DeviceTensor.of(memory.put(array), array.dtype.name, array.shape)
        for place, array in enumerate(inputs)
        if array is not None
    }
    node = Node.of(name, [*tensors.values()], {"omitted": omitted} | attributes)
    half = next(inputs[place].dtype for place, own in tensors.items() if own.type < 2)
    node.workspace = memory.put(np.full(kernels.workspace_bytes(node), 0xFF, np.uint8))
    node.output = memory.put(np.full((len(inputs[0]), attributes["outputs"]), np.nan, half))
    assert tile is None or kernels.choose_tile(MatmulShape(*tile[0]), tile[1])
    kernels.take_untuned_shapes()
    kernels.run_node(node, None)
    assert tile is None or not kernels.take_untuned_shapes()  # So it was this tile that ran.
    return [memory.get(own) for own in (node.output, *(tensors[place].data for place in states))]


def read_scores(kernels, memory, logits, size, k, draws=b"", tokens=None):
    """The best k of each row's first `size` logits, and those logits as floats."""
    rows, stride = logits.shape
    source = DeviceLogits(memory.put(logits), half_type(logits), rows, size, stride)
    best = memory.put(np.zeros((rows, k), CANDIDATE))
    floats = memory.put(np.zeros((rows, size), np.float32))
    each = memory.put(np.frombuffer(draws, np.uint64)) if draws else None
    kernels.top_k(
        source, Draws(each, None if tokens is None else memory.put(tokens), 1), k, best, None
    )
    kernels.widen(source, floats, None)
    return memory.get(best), memory.get(floats)


def shape_logits(kernels, memory, logits, rows, rules, masks, first):
    """The shaped logits of the rows from `first` on."""
    size, count = logits.shape[1], len(rows) - first
    source = DeviceLogits(memory.put(logits), half_type(logits), len(logits), size, size)
    shaped = memory.put(np.zeros((count, size), np.float32))
    call = ShapeCall(*map(memory.put, (rows, rules, masks)), shaped, first, count)
    kernels.shape(source, call, None)
    return memory.get(shaped)


def copy_rows(kernels, memory, source, destination, pairs):
    """Copies within the source if there is no destination."""
    start = memory.put(source)
    end, index = start if destination is None else memory.put(destination), memory.put(pairs)
    call = RowCopy(start, end, index, index + 4, 2, len(pairs), source.shape[1], len(source))
    kernels.copy_rows(call, None)
    return memory.get(end)
