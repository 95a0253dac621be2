"""Times the attention kernel beside torch's own attention and a plain copy."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention, functional

from specc.runtime.bundle.contract import ATTENTION_INDICES
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import padded
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.torch.graphed import TorchDevice, launch_node
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import pages_for
from specc.tools.bench.timing import medians_in_turns

_WORKING_SET = 1 << 30  # Each job reads this many bytes, so that none is served from the L2 cache.
_ROUNDS = 21
_SDPA_BACKENDS = (attention.SDPBackend.CUDNN_ATTENTION, attention.SDPBackend.EFFICIENT_ATTENTION)

Job = Callable[[int], object]  # It takes the layer whose keys and values it reads.


@dataclass(frozen=True, kw_only=True)
class Case:
    sequences: int = 1
    nodes: int = 32
    prefix: int = 2048
    heads: int = 32
    kv_heads: int = 32
    head_size: int = 128

    @property
    def kv_bytes(self) -> int:
        return self.sequences * (self.prefix + self.nodes) * self.kv_heads * self.head_size * 4


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The seconds of one call. Only ours also commits a path, applies RoPE and writes the cache."""

    ours: float
    sdpa: float  # This is the fastest SDPA back end that takes a dense mask.
    copy_bytes_per_second: float  # This counts the bytes read and the bytes written.


def time_attention(case: Case, kernels: Kernels) -> Timing:
    layers = min(max(_WORKING_SET // case.kv_bytes, 2), 64)
    device = TorchDevice(torch.device("cuda"))
    batch = _batch(case)
    with device.current():
        source, destination = _noise(_WORKING_SET // 2), _noise(_WORKING_SET // 2)
        jobs: dict[str, Job] = {
            "ours": _ours(case, batch, layers, kernels, device),
            "copy": lambda layer: destination.copy_(source),
            **_sdpa(case, batch, layers),
        }
        seconds = _interleaved_medians(jobs, layers, device)
    return Timing(
        ours=seconds.pop("ours"),
        copy_bytes_per_second=2 * _WORKING_SET / seconds.pop("copy"),
        sdpa=min(seconds.values()),
    )


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float16, device="cuda")


def _batch(case: Case) -> Batch:
    """Packs binary trees, each after a commit of three moves, padded as the engine pads them."""
    pages = pages_for(case.prefix + case.nodes)
    pool, segments = PagePool(case.sequences * pages), []
    for _ in range(case.sequences):
        sequence = KvSequence(pool)
        sequence.extend_chain([0] * (case.prefix - 4), 0)
        sequence.extend([0] * 5, [NO_PARENT, 0, 0, 2, 3], 0)
        sequence.commit([0, 2, 3, 4])
        parents = [(node - 1) // 2 for node in range(case.nodes)]
        segments.append(sequence.extend([0] * case.nodes, parents, case.nodes))
    return padded(Batch.pack(segments), pages)


def _ours(case: Case, batch: Batch, layers: int, kernels: Kernels, device: TorchDevice) -> Job:
    rows, pages = len(batch.slots), batch.page_table.size
    cache = _noise(layers, pages, case.kv_heads, 2, PAGE_SIZE, case.head_size)
    indices = [torch.tensor(batch.index(name), device="cuda") for name in ATTENTION_INDICES]
    qkv = _noise(rows, (case.heads + 2 * case.kv_heads) * case.head_size)
    rotary = _noise(rows, case.head_size).float()
    attributes = {"heads": case.heads, "kv_heads": case.kv_heads, "head_size": case.head_size}
    sizes = attributes | {"outputs": case.heads * case.head_size, "scale": case.head_size**-0.5}
    sizes["omitted"] = -1 << 3 + len(indices)  # It has no optional input.
    return lambda layer: launch_node(
        kernels, device.stream, "TreeAttention", [qkv, rotary, cache[layer], *indices], sizes
    )


def _sdpa(case: Case, batch: Batch, layers: int) -> dict[str, Job]:
    """Gives SDPA its best case: contiguous keys, a ready mask, and grouped heads as rows."""
    group, entries = case.heads // case.kv_heads, case.prefix + case.nodes
    queries = _noise(case.sequences, case.kv_heads, group * case.nodes, case.head_size)
    cache = _noise(layers, 2, case.sequences, case.kv_heads, entries, case.head_size)
    bits = np.unpackbits(batch.tree_mask[: case.nodes].view(np.uint8), axis=1, bitorder="little")
    mask = queries.new_zeros(group * case.nodes, -(-entries // 16) * 16)[:, :entries]
    unseen = torch.tensor(bits[:, : case.nodes] == 0, device="cuda").repeat(group, 1)
    mask[:, case.prefix :].masked_fill_(unseen, -torch.inf)

    def run(backend: attention.SDPBackend, layer: int) -> None:
        with attention.sdpa_kernel(backend):
            functional.scaled_dot_product_attention(queries, cache[layer, 0], cache[layer, 1], mask)

    jobs: dict[str, Job] = {}
    for backend in _SDPA_BACKENDS:
        with suppress(RuntimeError):  # This build of torch, or this GPU, may lack it.
            run(backend, 0)
            jobs[backend.name] = partial(run, backend)
    return jobs


def _interleaved_medians(
    jobs: Mapping[str, Job], layers: int, device: TorchDevice
) -> dict[str, float]:
    """Times each job as one CUDA graph over all the layers, so no launch waits for Python."""

    def every_layer(job: Job) -> None:
        for layer in range(layers):
            job(layer)

    for job in jobs.values():
        job(0)
    graphs = {name: device.capture(partial(every_layer, job)) for name, job in jobs.items()}
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))

    def seconds(replay: Callable[[], object]) -> float:
        replay()  # This keeps the GPU busy while the timed one is launched.
        start.record()
        replay()
        end.record()
        device.wait()
        return start.elapsed_time(end) / 1e3 / layers

    return medians_in_turns({name: partial(seconds, graphs[name]) for name in jobs}, _ROUNDS)
