"""torch's side of the GPU engine: its memory and graphs, and the decoder around our kernel."""

from contextlib import AbstractContextManager
from math import prod

import torch
from torch import Tensor

from specc.models.decoder import Decoder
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
        self._graphs: list[torch.cuda.CUDAGraph] = []  # torch cannot reuse a pool that lost all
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
        """Of any part of the memory that `zeros` gave."""
        start = max(start for start in self._memory if start <= address)
        return self._memory[start][address - start :].view(dtype)[: prod(shape)].view(shape)

    def array(self, address: int, shape: tuple[int, ...]) -> Tensor:
        return self.view(address, shape, torch.uint8)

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


class DecoderForward:
    def __init__(
        self, decoder: Decoder, model: ModelEntry, device: TorchDevice, kernels: Kernels
    ) -> None:
        self._decoder = decoder
        self._model = model
        self._kernels = kernels
        self._device = device
        self._workspace = device.zeros(kernels.workspace_bytes)

    def __call__(self, bindings: Bindings) -> Work:
        _, shapes, addresses = bindings
        sizes, contract = self._decoder.architecture, self._model.contract
        kv_pages = contract.by_layer(KV_PAGES)
        tensors = {
            name: self._device.view(addresses[name], shapes[name], getattr(torch, spec.dtype))
            for name, spec in contract.tensors.items()
        }
        call = attention_call(
            addresses,
            shapes,
            workspace=self._workspace,
            type=HALF_TYPES[self._model.types["kv"]],
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_size=sizes.head_size,
            pages=shapes[kv_pages[0]][0],
            scale=sizes.scale,
        )

        def attend(layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
            output = qkv.new_empty(len(qkv), sizes.heads * sizes.head_size)
            call.qkv, call.output = qkv.data_ptr(), output.data_ptr()
            call.rotary, call.rotary_size = rotary.data_ptr(), rotary.shape[1]
            call.kv_pages, call.window = addresses[kv_pages[layer]], sizes.window(layer)
            for index in POOL_INDICES:
                setattr(call, index, addresses[contract.states[kv_pages[layer]].index(index)])
            self._kernels.tree_attention(call, self._device.stream)
            return output

        def run() -> None:
            for name, output in self._decoder(tensors, attend).items():
                tensors[name].copy_(output)

        return run
