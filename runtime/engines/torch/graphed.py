"""Gives the CUDA engine torch's memory and graphs, and runs the decoder on the CUDA kernels."""

from contextlib import AbstractContextManager
from math import prod

import torch
from torch import Tensor

from specc.models.decoder import Decoder
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Operators
from specc.runtime.bundle.contract import KV_PAGES, POOL_INDICES
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.buckets import Bindings
from specc.runtime.engines.cuda.device import Work
from specc.runtime.engines.cuda.kernels import HALF_TYPES, Kernels, attention_call
from specc.runtime.system import Bytes


class TorchDevice:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.stream: int = self._stream.cuda_stream
        # Graphs can share their scratch memory: they run in turn, and leave nothing in it.
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # A pool dies with its last graph.
        self._memory: dict[int, Tensor] = {}

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def zeros(self, size: int) -> int:
        memory = torch.zeros(size, dtype=torch.uint8, device=self._stream.device)
        self._memory[memory.data_ptr()] = memory
        return memory.data_ptr()

    def pinned(self, size: int) -> Bytes:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def upload(self, address: int, pinned: Bytes) -> None:
        self._memory[address][: pinned.size].copy_(torch.from_numpy(pinned), non_blocking=True)

    def download(self, pinned: Bytes, address: int) -> None:
        torch.from_numpy(pinned).copy_(self._memory[address][: pinned.size], non_blocking=True)

    def view(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor over any part of the memory that `zeros` allocated."""
        start = max(start for start in self._memory if start <= address)
        return self._memory[start][address - start :].view(dtype)[: prod(shape)].view(shape)

    def array(self, address: int, shape: tuple[int, ...], dtype: str = "uint8") -> Tensor:
        return self.view(address, shape, getattr(torch, dtype))

    def capture(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        self._graphs.append(graph)
        return graph.replay

    def wait(self) -> None:
        self._stream.synchronize()


class _CudaOperators(Operators):
    """Runs attention on the CUDA kernel, over the buffers of one size of call."""

    def __init__(
        self,
        bindings: Bindings,
        model: ModelEntry,
        device: TorchDevice,
        kernels: Kernels,
        workspace: int,
    ) -> None:
        _, shapes, addresses = bindings
        super().__init__(
            {
                name: device.view(addresses[name], shapes[name], getattr(torch, spec.dtype))
                for name, spec in model.contract.tensors.items()
            }
        )
        self._addresses, self._states = addresses, model.contract.states
        self._kernels, self._device = kernels, device
        self._kv_pages = model.contract.by_layer(KV_PAGES)
        pages, kv_type = shapes[self._kv_pages[0]][0], HALF_TYPES[model.types["kv"]]
        self._call = attention_call(
            addresses, shapes, workspace=workspace, type=kv_type, pages=pages
        )

    def attention(self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec) -> Tensor:
        call, cache = self._call, self._kv_pages[spec.cache_layer]
        output = qkv.new_empty(len(qkv), spec.width)
        call.qkv, call.output = qkv.data_ptr(), output.data_ptr()
        call.rotary, call.rotary_size = rotary.data_ptr(), rotary.shape[1]
        call.heads, call.kv_heads, call.head_size = spec.heads, spec.kv_heads, spec.head_size
        call.kv_pages, call.scale, call.window = self._addresses[cache], spec.scale, spec.window
        for index in POOL_INDICES:
            setattr(call, index, self._addresses[self._states[cache].index(index)])
        self._kernels.tree_attention(call, self._device.stream)
        return output


class DecoderForward:
    def __init__(
        self, decoder: Decoder, model: ModelEntry, device: TorchDevice, kernels: Kernels
    ) -> None:
        self._decoder = decoder
        self._shared = model, device, kernels, device.zeros(kernels.workspace_bytes)

    def __call__(self, bindings: Bindings) -> Work:
        operators = _CudaOperators(bindings, *self._shared)

        def run() -> None:
            for name, output in self._decoder(operators.tensors, operators).items():
                operators.tensors[name].copy_(output)

        return run
