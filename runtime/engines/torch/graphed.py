"""torch's side of the GPU engine: its memory and graphs, and the decoder around our kernel."""

from contextlib import AbstractContextManager
from math import prod

import torch
from torch import Tensor

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.device import Work
from specc.runtime.engines.cuda.engine import Bindings
from specc.runtime.engines.cuda.kernels import HALF_TYPES, Kernels, attention_call
from specc.runtime.engines.torch.part import DecoderPart
from specc.runtime.system import Bytes


class TorchDevice:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.stream: int = self._stream.cuda_stream
        # Graphs can share their scratch memory: they run in turn, and leave nothing in it.
        self._pool = torch.cuda.graph_pool_handle()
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
        return graph.replay

    def wait(self) -> None:
        self._stream.synchronize()


class DecoderForward:
    def __init__(
        self, part: DecoderPart, model: ModelEntry, device: TorchDevice, kernels: Kernels
    ) -> None:
        self._part = part
        self._model = model
        self._kernels = kernels
        self._device = device
        self._workspace = device.zeros(kernels.workspace_bytes)

    def __call__(self, bindings: Bindings) -> Work:
        model, view = self._model, self._device.view
        ids, positions, scored = (
            view(bindings.inputs[name], bindings.shapes[name], torch.int32)
            for name in ("input_ids", "positions", "logit_rows")
        )
        dtype, hidden_shape = self._part.dtype, (bindings.bucket.rows, model.hidden_size)
        hidden_in = None if model.has_embedding else view(bindings.hidden_in, hidden_shape, dtype)
        if model.has_head:
            result = view(bindings.logits, (bindings.bucket.scored, model.logit_count), dtype)
        else:
            result = view(bindings.hidden_out, hidden_shape, dtype)
        call = attention_call(
            bindings.inputs,
            bindings.shapes,
            workspace=self._workspace,
            type=HALF_TYPES[model.types["kv"]],
            heads=model.heads,
            kv_heads=model.kv_heads,
            head_size=model.head_size,
            pages=bindings.pages,
            scale=model.head_size**-0.5,
        )

        def attend(layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
            output = qkv.new_empty(len(qkv), model.heads * model.head_size)
            call.qkv, call.output = qkv.data_ptr(), output.data_ptr()
            call.rotary, call.rotary_size = rotary.data_ptr(), rotary.shape[1]
            call.kv_pages, call.window = bindings.kv_pages[layer], model.window(layer)
            self._kernels.tree_attention(call, self._device.stream)
            return output

        return lambda: result.copy_(self._part(ids, positions, scored, hidden_in, attend))
