"""The engine of both GPU back ends: buffers allocated once, and a CUDA graph for each bucket."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specc.runtime.bundle.contract import EMBEDDINGS, FEATURES_OUT, HIDDEN, LOGITS
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch, Engine, TreePlan
from specc.runtime.engines.cuda.buckets import (
    Bindings,
    Bucket,
    Capacity,
    StagedInputs,
    input_offsets,
)
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.features import FeatureReader, store_features
from specc.runtime.engines.cuda.growth import Grower
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.features import FeaturePages, feature_shape
from specc.runtime.engines.scores import Features, Scores
from specc.runtime.errors import SpeccError
from specc.runtime.limits import GROWN_CHILDREN, MAX_DRAWN_TOKENS, PREFILL_CHUNK

_log = logging.getLogger("specc")

Forward = Callable[[Bindings], Work]


class _Pass(NamedTuple):
    bindings: Bindings
    staged: StagedInputs
    work: Work
    replay: Work


class GraphEngine(Engine):
    """A call waits for the GPU once, even if it samples or grows whole trees."""

    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        model: ModelEntry,
        capacity: Capacity,
        forward: Forward,
        tuner: TileTuner | None = None,
    ) -> None:
        self.exact = model.exact
        self._tuner = tuner
        self._device = device
        self._kernels = kernels
        self._forward = forward
        self._capacity = capacity
        self._passes: dict[Bucket, _Pass] = {}
        self._growths: dict[tuple[int, TreePlan], Work] = {}
        self._captures = True
        self._contract = contract = model.contract
        self._has_logits = bool(contract.of_kind(LOGITS))
        self.takes_embeddings = EMBEDDINGS in contract.inputs
        self._reader: FeatureReader | None = None

        rows, largest = capacity.limits.rows, capacity.sizes(Bucket.largest(capacity.limits))
        _, input_bytes = input_offsets(contract.batch_inputs, largest)
        with device.current():
            self._staging, self._inputs = device.pinned(input_bytes), device.zeros(input_bytes)
            self._logits = logits = LogitBuffer(device, kernels, model, rows, capacity.vocab_size)
            self._addresses = dict.fromkeys(contract.of_kind(LOGITS), logits.address)
            for name, state in contract.states.items():
                address = device.zeros(state.nbytes(largest))
                self._addresses |= {name: address, state.output: address}
            placed = {*self._addresses, *contract.batch_inputs, *contract.borrowed}
            for name, spec in contract.tensors.items():
                if name not in placed:
                    self._addresses[name] = device.zeros(spec.nbytes(largest))
            self.hidden = {
                name: device.array(self._addresses[name], (rows, spec.nbytes({"rows": 1})))
                for name, spec in contract.of_kind(HIDDEN).items()
            }
            if shape := feature_shape(contract, model.architecture.hidden_size, capacity.pages):
                address = device.zeros(4 * prod(shape))
                array = device.array(address, shape, "float32")
                self.features = FeaturePages(array, address, shape)
            if output := contract.head_output:
                self._head_output = device.pinned(output.nbytes(largest))
            if not contract.borrowed:
                self._warm_up()
        self.draws = logits.size >= GROWN_CHILDREN and capacity.vocab_size <= MAX_DRAWN_TOKENS
        architecture = model.architecture  # Growth writes only the inputs of full attention.
        self.grows = self.draws and not (architecture.pooled_window or architecture.recurrent)

    def borrow(self, target: Engine, places: Sequence[int]) -> None:
        assert target.features
        device, rows = self._device, self._capacity.limits.rows
        with device.current():
            self._reader = FeatureReader(device, self._kernels, target.features, [*places], rows)
            if self._contract.borrowed:
                assert isinstance(target, GraphEngine)
                self._addresses |= {n: target._addresses[n] for n in self._contract.borrowed}
                self._warm_up()

    def run(self, batch: Batch) -> Scores:
        bucket, plan = self._capacity.bucket_for(batch), batch.plan
        with self._device.current():
            growth = None if plan is None else self._growth(bucket.sequences, plan)
            (_, _, addresses), staged, _, replay = self._pass(bucket)
            staged.fill(batch)
            start = perf_counter()
            self._device.upload(self._inputs, staged.buffer)
            if self._reader:
                self._reader.read(batch, addresses)
            replay()
            if self.features:
                store_features(self._device, self._kernels, self.features, batch, addresses)
            if growth:
                self._grower.fill(batch)
                growth()
            rows = len(batch.logit_rows) if self._has_logits and not growth else 0
            best, drawn = self._logits.summarise(rows, batch.draws)
            shaped = self._logits.shape(batch) if batch.shapings else None
            features = NO_FEATURES if growth else self._download_head_output(batch)
            self._device.wait()
            self.busy_seconds += perf_counter() - start
        grown = self._grower.read(batch, bucket.sequences) if growth else ()
        return DeviceScores(self._logits, best, drawn, features, grown, shaped)

    def _warm_up(self) -> None:
        """Captures the common buckets now, or `auto` would count a capture as a slow pass."""
        for rows in (1 << power for power in range(PREFILL_CHUNK.bit_length())):
            for scored in {1, rows}:
                self._pass(Bucket(rows, scored, sequences=1), self._tuner)

    @cached_property
    def _grower(self) -> Grower:
        return Grower(self._device, self._kernels, self._logits, self._capacity.limits.sequences)

    def _download_head_output(self, batch: Batch) -> Features:
        if not (spec := self._contract.head_output):
            return NO_FEATURES
        sizes = {"logit_rows": len(batch.logit_rows)}
        if size := spec.nbytes(sizes):
            self._device.download(self._head_output[:size], self._addresses[FEATURES_OUT])
        return np.ndarray(spec.resolve(sizes), np.float32, self._head_output)

    def _pass(self, bucket: Bucket, tuner: TileTuner | None = None) -> _Pass:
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
        if tuner and self.exact and self._captures:
            with self._trying_graphs():
                tuner.tune(work)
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
        if self._captures:
            with self._trying_graphs():
                return self._device.capture(work)
        return work

    @contextmanager
    def _trying_graphs(self) -> Iterator[None]:
        try:
            yield
        except (SpeccError, RuntimeError) as error:
            cause, self._captures = str(error).partition("\n")[0], False
            _log.warning("Cannot capture a CUDA graph (%s), so passes will be slower", cause)
