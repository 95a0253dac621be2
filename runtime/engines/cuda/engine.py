"""The engine of both GPU back ends: buffers allocated once, and a CUDA graph for each bucket."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specc.runtime.bundle.contract import FEATURES_OUT, HIDDEN, LOGITS, state_sizes
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch, Features, Scores
from specc.runtime.engines.cuda.buckets import LARGEST, Bucket, StagedInputs, input_offsets
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.requirements import refuse, require_memory
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.engines.memory import MemoryPlan, Needs, fit
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_ROWS, PREFILL_CHUNK

_ALLOWANCE = 256 << 20  # for a pass's activations and workspaces
_log = logging.getLogger("specc")


class Bindings(NamedTuple):
    """The shape and the device address of every tensor in the contract, for one bucket."""

    bucket: Bucket
    shapes: dict[str, tuple[int, ...]]
    addresses: dict[str, int]


Forward = Callable[[Bindings], Work]


def most_pages(model: ModelEntry) -> int:
    """TensorRT counts a tensor's elements in 32 bits."""
    page = max(prod(state.resolve(state_sizes(1))) for state in model.contract.states.values())
    return (2**31 - 1) // page


def plan_on_gpu(needs: Needs, gpu: str, free_bytes: int) -> MemoryPlan:
    """The budget is for the GPU's memory, besides the driver's own."""
    needs = replace(needs, on_gpu=True)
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
        self._captures = True
        self._contract = contract = model.contract

        largest = LARGEST.sizes(pages)
        _, input_bytes = input_offsets(contract.batch_inputs, largest)
        logit_count = len(model.head_tokens) or model.vocab_size
        with device.current():
            self._staging, self._inputs = device.pinned(input_bytes), device.zeros(input_bytes)
            self._logits = LogitBuffer(device, kernels, model.types["activations"], logit_count)
            self._addresses = dict.fromkeys(contract.of_kind(LOGITS), self._logits.address)
            for name, state in contract.states.items():
                address = device.zeros(state.nbytes(largest))
                self._addresses |= {name: address, state.output: address}
            if spec := contract.host_features:
                self._addresses[FEATURES_OUT] = device.zeros(spec.nbytes(largest))
                self._features = device.pinned(spec.nbytes(largest))
            self.hidden = {}
            for name, spec in contract.of_kind(HIDDEN).items():
                self._addresses[name] = address = device.zeros(spec.nbytes(largest))
                self.hidden[name] = device.array(address, (MAX_ROWS, spec.nbytes({"rows": 1})))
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
            features = self._download_features(batch)
            self.busy_seconds += perf_counter() - start
        return DeviceScores(self._logits, len(batch.logit_rows), features)

    def _download_features(self, batch: Batch) -> Features:
        if not (spec := self._contract.host_features):
            return NO_FEATURES
        sizes = {"rows": len(batch.slots), "logit_rows": len(batch.logit_rows)}
        if size := spec.nbytes(sizes):
            self._device.download(self._features[:size], self._addresses[FEATURES_OUT])
            self._device.wait()
        return np.ndarray(spec.resolve(sizes), np.float32, self._features)

    def _capture(self, bucket: Bucket) -> None:
        sizes = bucket.sizes(self._pages)
        staged = StagedInputs(self._contract.batch_inputs, sizes, self._staging)
        shapes = {name: spec.resolve(sizes) for name, spec in self._contract.tensors.items()}
        indices = {name: self._inputs + offset for name, offset in staged.offsets.items()}
        work = self._forward(Bindings(bucket, shapes, indices | self._addresses))
        # Libraries set themselves up in a first pass, which cannot be captured. Its rows are dead.
        self._launch(staged, work)
        self._graphs[bucket] = staged, self._captured(work) if self._captures else work

    def _captured(self, work: Work) -> Work:
        try:
            return self._device.capture(work)
        except (SpeccError, RuntimeError) as error:
            cause, self._captures = str(error).partition("\n")[0], False
            _log.warning("Cannot capture a CUDA graph (%s), so passes will be slower", cause)
            return work

    def _launch(self, staged: StagedInputs, work: Work) -> None:
        self._device.upload(self._inputs, staged.buffer)
        work()
        self._device.wait()
