"""Runs the CUDA kernels on NumPy arrays: on a GPU, or on the host through the stand-in.

It imports no torch until it must, since the sanitised process imports it too.
"""

import ctypes
import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from specc.runtime.engines.cuda import build
from specc.runtime.engines.cuda.kernels import (
    CANDIDATE,
    DeviceLogits,
    Draws,
    Kernels,
    RowCopy,
    attention_call,
)
from support import once

STAND_IN = Path(__file__).parents[2] / "plugins_cuda" / "host"


def build_on_stand_in(folder, *flags):
    flags = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Wall", "-Werror", *flags]
    flags += ["-mf16c"] if platform.machine() == "x86_64" else []

    def compile_one(source):
        output = folder / f"{source.stem}.o"
        subprocess.run(
            ["g++", *flags, f"-I{STAND_IN}", "-c", "-xc++", source, "-o", output], check=True
        )
        return output

    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_one, build.sources().glob("kernels/*.cu")))
    subprocess.run(["g++", *flags, "-shared", *objects, "-o", folder / "kernels.so"], check=True)
    return folder / "kernels.so"


def stand_in_library():
    return once.built("stand-in", lambda folder: build_on_stand_in(folder, "-O2")) / "kernels.so"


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


def attend(kernels, memory, qkv, rotary, kv_pages, indices, window=0):
    """The output and the updated pages. The output and the workspace start as NaN."""
    pages, kv_heads, _, _, head_size = kv_pages.shape
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    call = attention_call(
        {name: memory.put(array) for name, array in indices.items()},
        {name: array.shape for name, array in indices.items()},
        qkv=memory.put(qkv),
        rotary=memory.put(rotary),
        kv_pages=memory.put(kv_pages),
        output=memory.put(np.full((len(qkv), heads * head_size), np.nan, qkv.dtype)),
        workspace=memory.put(np.full(kernels.workspace_bytes, 0xFF, np.uint8)),
        type=half_type(qkv),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotary_size=rotary.shape[1],
        pages=pages,
        window=window,
        scale=head_size**-0.5,
    )
    kernels.tree_attention(call, None)
    return memory.get(call.output), memory.get(call.kv_pages)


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


def copy_rows(kernels, memory, source, destination, pairs):
    """Copies within the source if there is no destination."""
    start = memory.put(source)
    end, index = start if destination is None else memory.put(destination), memory.put(pairs)
    call = RowCopy(start, end, index, index + 4, 2, len(pairs), source.shape[1], len(source))
    kernels.copy_rows(call, None)
    return memory.get(end)
