"""Gives the CUDA engine torch's memory and graphs, and runs the decoder on the CUDA kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from specc.models.decoder import Decoder
from specc.models.operators import Rows, plus
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.buckets import Bindings
from specc.runtime.engines.cuda.device import Event, Work
from specc.runtime.engines.cuda.kernels import DeviceTensor, Kernels, Node
from specc.runtime.engines.cuda.operators import CudaOperators
from specc.runtime.engines.torch.sharding import SummedInRankOrder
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

    def event(self) -> Event:
        event = torch.cuda.Event()  # type: ignore[no-untyped-call]
        return Event(partial(event.record, self._stream), event.synchronize)

    def wait(self) -> None:
        self._stream.synchronize()


class Launcher(CudaOperators):
    """Launches each node at once, over the buffers of one size of call."""

    def __init__(
        self, bindings: Bindings, model: ModelEntry, device: TorchDevice, kernels: Kernels
    ) -> None:
        _, shapes, addresses = bindings
        super().__init__(
            {
                name: device.view(addresses[name], shapes[name], getattr(torch, spec.dtype))
                for name, spec in model.contract.tensors.items()
            }
        )
        self.model, self._device, self._kernels = model, device, kernels

    def linear(
        self,
        rows: Rows,
        matrix: nn.Module,
        activation: str = "none",
        gate: nn.Module | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if isinstance(matrix, SummedInRankOrder):
            return plus(residual, matrix.join(super().linear(rows, matrix.shard)))
        return super().linear(rows, matrix, activation, gate, residual)

    def emit(
        self, name: str, inputs: list[Tensor], states: Sequence[str], attributes: dict[str, Any]
    ) -> Tensor:
        return launch_node(self._kernels, self._device.stream, name, inputs, attributes)

    def run(self, decoder: Decoder) -> None:
        for name, output in decoder(self.tensors, self).items():
            self.tensors[name].copy_(output)


def launch_node(
    kernels: Kernels, stream: int, name: str, inputs: list[Tensor], attributes: dict[str, Any]
) -> Tensor:
    """Returns the node's output. torch allocates it and the workspace, on the current stream."""
    inputs = [own.contiguous() for own in inputs]
    listed = [DeviceTensor.of(t.data_ptr(), str(t.dtype).split(".")[1], t.shape) for t in inputs]
    node, half = Node.of(name, listed, attributes), next(t for t in inputs if t.itemsize == 2)
    output = half.new_empty(len(inputs[0]), attributes["outputs"])
    workspace = half.new_empty(kernels.workspace_bytes(node), dtype=torch.uint8)
    node.output, node.workspace = output.data_ptr(), workspace.data_ptr()
    kernels.run_node(node, stream)
    return output


def decoder_forward(
    decoder: Decoder, model: ModelEntry, device: TorchDevice, kernels: Kernels, bindings: Bindings
) -> Work:
    return lambda: Launcher(bindings, model, device, kernels).run(decoder)
