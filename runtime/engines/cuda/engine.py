"""The engine of both GPU back ends: buffers allocated once, and a CUDA graph for each bucket."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specc.runtime.bundle.contract import FEATURES_OUT, HIDDEN, LOGITS
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch, Features, Scores, TreePlan
from specc.runtime.engines.cuda.buckets import (
    Bindings,
    Bucket,
    Capacity,
    StagedInputs,
    input_offsets,
)
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.growth import Grower
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.errors import SpeccError
from specc.runtime.limits import GROWN_CHILDREN, MAX_DRAWN_TOKENS, PREFILL_CHUNK

_log = logging.getLogger("specc")

Forward = Callable[[Bindings], Work]


class _Pass(NamedTuple):
    bindings: Bindings
    staged: StagedInputs
    work: Work
    replay: Work


class GraphEngine:
    """A call waits for the GPU once, even if it samples or grows whole trees."""

    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        model: ModelEntry,
        capacity: Capacity,
        forward: Forward,
    ) -> None:
        self.busy_seconds = 0.0
        self._device = device
        self._forward = forward
        self._capacity = capacity
        self._passes: dict[Bucket, _Pass] = {}
        self._growths: dict[tuple[int, TreePlan], Work] = {}
        self._captures = True
        self._contract = contract = model.contract
        self._has_logits = bool(contract.of_kind(LOGITS))

        rows, largest = capacity.limits.rows, capacity.sizes(Bucket.largest(capacity.limits))
        _, input_bytes = input_offsets(contract.batch_inputs, largest)
        with device.current():
            self._staging, self._inputs = device.pinned(input_bytes), device.zeros(input_bytes)
            shape = rows, len(model.head_tokens) or model.vocab_size
            self._logits = logits = LogitBuffer(
                device,
                kernels,
                model.types["activations"],
                shape,
                capacity.vocab_size,
                model.head_tokens,
            )
            self._grower = Grower(device, kernels, logits, capacity.limits.sequences)
            self._addresses = dict.fromkeys(contract.of_kind(LOGITS), logits.address)
            for name, state in contract.states.items():
                address = device.zeros(state.nbytes(largest))
                self._addresses |= {name: address, state.output: address}
            if spec := contract.host_features:
                self._addresses[FEATURES_OUT] = device.zeros(spec.nbytes(largest))
                self._features = device.pinned(spec.nbytes(largest))
            self.hidden = {}
            for name, spec in contract.of_kind(HIDDEN).items():
                self._addresses[name] = address = device.zeros(spec.nbytes(largest))
                self.hidden[name] = device.array(address, (rows, spec.nbytes({"rows": 1})))
            # Common buckets are captured now, or `auto` would count a capture as a slow pass.
            for rows in (1 << power for power in range(PREFILL_CHUNK.bit_length())):
                for scored in {1, rows}:
                    self._pass(Bucket(rows, scored, sequences=1))
        self.draws = logits.size >= GROWN_CHILDREN and capacity.vocab_size <= MAX_DRAWN_TOKENS
        self.grows = self.draws and not model.architecture.pooled_window

    def run(self, batch: Batch) -> Scores:
        bucket, plan = self._capacity.bucket_for(batch), batch.plan
        with self._device.current():
            growth = None if plan is None else self._growth(bucket.sequences, plan)
            _, staged, _, replay = self._pass(bucket)
            staged.fill(batch)
            start = perf_counter()
            self._device.upload(self._inputs, staged.buffer)
            replay()
            if growth:
                self._grower.fill(batch)
                growth()
            rows = len(batch.logit_rows) if self._has_logits and not growth else 0
            best, drawn = self._logits.summarise(rows, batch.draws)
            features = NO_FEATURES if growth else self._download_features(batch)
            self._device.wait()
            self.busy_seconds += perf_counter() - start
        grown = self._grower.read(batch, bucket.sequences) if growth else ()
        return DeviceScores(self._logits, best, drawn, features, grown)

    def _download_features(self, batch: Batch) -> Features:
        if not (spec := self._contract.host_features):
            return NO_FEATURES
        sizes = {"rows": len(batch.slots), "logit_rows": len(batch.logit_rows)}
        if size := spec.nbytes(sizes):
            self._device.download(self._features[:size], self._addresses[FEATURES_OUT])
        return np.ndarray(spec.resolve(sizes), np.float32, self._features)

    def _pass(self, bucket: Bucket) -> _Pass:
        if bucket in self._passes:
            return self._passes[bucket]
        sizes = self._capacity.sizes(bucket)
        staged = StagedInputs(self._contract.batch_inputs, sizes, self._staging)
        shapes = {name: spec.resolve(sizes) for name, spec in self._contract.tensors.items()}
        indices = {name: self._inputs + offset for name, offset in staged.offsets.items()}
        bindings = Bindings(bucket, shapes, indices | self._addresses)
        work = self._forward(bindings)
        # Libraries set themselves up in a first pass, which cannot be captured. It is all padding.
        self._device.upload(self._inputs, staged.buffer)
        work()
        self._device.wait()
        self._passes[bucket] = _Pass(bindings, staged, work, self._captured(work))
        return self._passes[bucket]

    def _growth(self, sequences: int, plan: TreePlan) -> Work:
        def pass_of(rows: int) -> tuple[Bindings, Work]:
            rows = self._capacity.padded_rows(rows)
            bindings, _, work, _ = self._pass(Bucket(rows, rows, sequences))
            return bindings, work

        if (key := (sequences, plan)) not in self._growths:
            self._growths[key] = self._captured(self._grower.work(sequences, plan, pass_of))
        return self._growths[key]

    def _captured(self, work: Work) -> Work:
        try:
            return self._device.capture(work) if self._captures else work
        except (SpeccError, RuntimeError) as error:
            cause, self._captures = str(error).partition("\n")[0], False
            _log.warning("Cannot capture a CUDA graph (%s), so passes will be slower", cause)
            return work
