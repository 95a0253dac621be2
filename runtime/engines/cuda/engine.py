"""The engine of both GPU back ends: buffers allocated once, and a CUDA graph for each bucket."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from time import perf_counter

import numpy as np

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch, Scores
from specc.runtime.engines.cuda.buckets import LARGEST, Bucket, InputLayout, StagedInputs
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.requirements import refuse, require_memory
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.engines.memory import MemoryPlan, Needs, fit
from specc.runtime.limits import MAX_ROWS, PAGE_SIZE, PREFILL_CHUNK

_ALLOWANCE = 256 << 20  # for a pass's activations and workspaces


@dataclass(frozen=True, kw_only=True)
class Bindings:
    """Where one bucket's pass finds its inputs and leaves its outputs, on the device."""

    bucket: Bucket
    shapes: dict[str, tuple[int, ...]]  # by the names of Batch
    inputs: dict[str, int]
    kv_pages: list[int]  # by layer
    pages: int
    logits: int
    hidden_in: int  # these two as in a Stage
    hidden_out: int


Forward = Callable[[Bindings], Work]


def plan_on_gpu(needs: Needs, gpu: str, free_bytes: int) -> MemoryPlan:
    """The budget is for the GPU's memory, besides the driver's own."""
    buffers = sum(2 * LogitBuffer.bytes_for(m.vocab_size) + _ALLOWANCE for m in needs.models)
    if needs.budget is None:
        others = buffers + needs.cache_bytes(needs.cache)
        require_memory(gpu, free_bytes, needs.weight_bytes, others)
        return MemoryPlan(needs.cache)
    if needs.budget > free_bytes:
        raise refuse(f"{gpu} has {free_bytes / 1e9:.1f} GB free", "lower the memory budget")
    return fit(needs, buffers)


class GraphEngine:
    def __init__(
        self, device: Device, kernels: Kernels, model: ModelEntry, pages: int, forward: Forward
    ) -> None:
        self.busy_seconds = 0.0
        self._device = device
        self._forward = forward
        self._pages = pages
        self._graphs: dict[Bucket, tuple[StagedInputs, Work]] = {}

        input_bytes = 4 * InputLayout(LARGEST, pages).size
        layer_bytes = pages * PAGE_SIZE * model.kv_bytes_per_token // model.layers
        with device.current():
            self._staging = device.pinned(input_bytes).view(np.int32)
            self._inputs = device.zeros(input_bytes)
            self._kv_pages = [device.zeros(layer_bytes) for _ in range(model.layers)]
            self._logits = LogitBuffer(
                device, kernels, model.types["activations"], model.logit_count
            )
            hidden_shape = (MAX_ROWS, 2 * model.hidden_size)
            self._hidden = [device.zeros(prod(hidden_shape)) for _ in range(2)]
            self.hidden_in, self.hidden_out = (
                device.array(at, hidden_shape) for at in self._hidden
            )
            # Now, or `auto` would take the time to capture for the cost of a pass.
            for rows in (1 << power for power in range(PREFILL_CHUNK.bit_length())):
                for scored in {1, rows}:
                    self._capture(Bucket(rows, scored, sequences=1))

    def run(self, batch: Batch) -> Scores:
        bucket = Bucket.holding(batch)
        with self._device.current():
            if bucket not in self._graphs:
                self._capture(bucket)
            staged, replay = self._graphs[bucket]
            staged.fill(batch)
            start = perf_counter()
            self._launch(staged, replay)
            self.busy_seconds += perf_counter() - start
        return DeviceScores(self._logits, len(batch.logit_rows))

    def _capture(self, bucket: Bucket) -> None:
        layout = InputLayout(bucket, self._pages)
        staged = StagedInputs(layout, self._staging)
        work = self._forward(
            Bindings(
                bucket=bucket,
                shapes=layout.shapes,
                inputs={name: self._inputs + 4 * at for name, at in layout.offsets.items()},
                kv_pages=self._kv_pages,
                pages=self._pages,
                logits=self._logits.address,
                hidden_in=self._hidden[0],
                hidden_out=self._hidden[1],
            )
        )
        # Libraries set themselves up in a first pass, which cannot be captured. Its rows are dead.
        self._launch(staged, work)
        self._graphs[bucket] = staged, self._device.capture(work)

    def _launch(self, staged: StagedInputs, work: Work) -> None:
        self._device.upload(self._inputs, staged.buffer.view(np.uint8))
        work()
        self._device.wait()
