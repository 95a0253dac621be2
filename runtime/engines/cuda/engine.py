"""The engine of both GPU back ends: buffers allocated once, and a CUDA graph for each bucket."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from specc.runtime.bundle.contract import FEATURE_PAGES, FEATURES_OUT, HIDDEN, LOGITS
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch, Engine
from specc.runtime.engines.cuda.buckets import (
    Bindings,
    Bucket,
    Capacity,
    StagedInputs,
    input_offsets,
)
from specc.runtime.engines.cuda.device import Device, Work
from specc.runtime.engines.cuda.features import FeatureReader, store_features
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.scores import DeviceScores, LogitBuffer
from specc.runtime.engines.cuda.state_memory import DeviceMemory
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.features import FeaturePages, feature_shape
from specc.runtime.engines.scores import Features, Scores
from specc.runtime.engines.state_memory import StateMemory
from specc.runtime.errors import SpeccError
from specc.runtime.limits import GROWN_CHILDREN, MAX_DRAWN_TOKENS, PREFILL_CHUNK

_log = logging.getLogger("specc")

Forward = Callable[[Bindings], Work]


class Pass(NamedTuple):
    bindings: Bindings
    staged: StagedInputs
    work: Work
    replay: Work


class GraphEngine(Engine):
    """A call waits for the GPU once. `step/` runs the same passes with no wait."""

    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        model: ModelEntry,
        capacity: Capacity,
        forward: Forward,
        tuner: TileTuner | None = None,
    ) -> None:
        self.model, self.exact = model, model.exact
        self._tuner = tuner
        self.device = device
        self.kernels = kernels
        self._forward = forward
        self.capacity = capacity
        self._passes: dict[Bucket, Pass] = {}
        self._captures = True
        self._contract = contract = model.contract
        self._has_logits = bool(contract.of_kind(LOGITS))
        self.reader: FeatureReader | None = None

        rows, largest = capacity.limits.rows, capacity.sizes(Bucket.largest(capacity.limits))
        _, input_bytes = input_offsets(contract.batch_inputs, largest)
        with device.current():
            self._staging, self._inputs = device.pinned(input_bytes), device.zeros(input_bytes)
            self.logits = logits = LogitBuffer(device, kernels, model, rows, capacity.vocab_size)
            self._addresses = dict.fromkeys(contract.of_kind(LOGITS), logits.address)
            for name, at in contract.buffers(lambda own: device.zeros(own.nbytes(largest))).items():
                self._addresses |= {name: at, contract.states[name].output: at}
            given = contract.given_inputs.items()
            self._given = {name: device.pinned(spec.nbytes(largest)) for name, spec in given}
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
            if not (contract.borrowed or model.vision):
                self._warm_up()
        self.draws = logits.size >= GROWN_CHILDREN and capacity.vocab_size <= MAX_DRAWN_TOKENS

    def memory(self) -> StateMemory:
        features = {FEATURE_PAGES: self.features.address} if self.features else {}
        return DeviceMemory(self.device, self.kernels, self._addresses | features)

    def borrow(self, target: Engine, places: Sequence[int]) -> None:
        assert target.features
        device, rows = self.device, self.capacity.limits.rows
        with device.current():
            self.reader = FeatureReader(device, self.kernels, target.features, [*places], rows)
            if self._contract.borrowed:
                assert isinstance(target, GraphEngine)
                self._addresses |= {n: target._addresses[n] for n in self._contract.borrowed}
                self._warm_up()

    def run(self, batch: Batch) -> Scores:
        with self.device.current():
            own = self.pass_of(self.capacity.bucket_for(batch))
            self.upload(own, batch)
            start = perf_counter()
            if self.reader:
                self.reader.read(batch, own.bindings)
            own.replay()
            self.store_features(own.bindings)
            scores = self.summarise(batch)
            self.device.wait()
            self.busy_seconds += perf_counter() - start
        return scores

    def upload(self, own: Pass, batch: Batch) -> None:
        """Enqueues the copy of a batch's inputs. The last batch's pass must have ended."""
        own.staged.fill(batch)
        self.device.upload(self._inputs, own.staged.buffer)
        for name, array in batch.given.items():
            (pinned := self._given[name][: array.nbytes]).view(array.dtype)[:] = array.ravel()
            self.device.upload(self._addresses[name], pinned)

    def store_features(self, bindings: Bindings) -> None:
        if self.features:
            store_features(self.device, self.kernels, self.features, bindings)

    def summarise(self, batch: Batch) -> Scores:
        """Enqueues what the host needs of a pass. The scores are valid once that has run."""
        rows = len(batch.logit_rows) if self._has_logits else 0
        best, drawn = self.logits.summarise(rows, batch.draws)
        shaped = self.logits.shape(batch) if batch.shapings else None
        return DeviceScores(self.logits, best, drawn, self._download_head_output(batch), shaped)

    def _warm_up(self) -> None:
        """Captures the common buckets now, or `auto` would count a capture as a slow pass."""
        for rows in (1 << power for power in range(PREFILL_CHUNK.bit_length())):
            for scored in {1, rows}:
                self.pass_of(Bucket(rows, scored, sequences=1), self._tuner)

    def _download_head_output(self, batch: Batch) -> Features:
        if not (spec := self._contract.head_output):
            return NO_FEATURES
        sizes = {"logit_rows": len(batch.logit_rows)}
        if size := spec.nbytes(sizes):
            self.device.download(self._head_output[:size], self._addresses[FEATURES_OUT])
        return np.ndarray(spec.resolve(sizes), np.float32, self._head_output)

    def pass_of(self, bucket: Bucket, tuner: TileTuner | None = None) -> Pass:
        if bucket in self._passes:
            return self._passes[bucket]
        self.device.wait()  # A step in flight may not have read the staged inputs yet.
        sizes = self.capacity.sizes(bucket)
        staged = StagedInputs(self._contract.batch_inputs, sizes, self._staging)
        shapes = {name: spec.resolve(sizes) for name, spec in self._contract.tensors.items()}
        indices = {name: self._inputs + offset for name, offset in staged.offsets.items()}
        bindings = Bindings(bucket, shapes, indices | self._addresses)
        work = self._forward(bindings)
        # Libraries set themselves up in a first pass, which cannot be captured. It is all padding.
        self.device.upload(self._inputs, staged.buffer)
        work()
        self.device.wait()
        if tuner and self.exact and self._captures:
            with self._trying_graphs():
                tuner.tune(work)
        self._passes[bucket] = Pass(bindings, staged, work, self.captured(work) or work)
        return self._passes[bucket]

    def captured(self, work: Work) -> Work | None:
        """Returns the work as a CUDA graph, unless this engine has failed to capture one."""
        if self._captures:
            with self._trying_graphs():
                return self.device.capture(work)
        return None

    @contextmanager
    def _trying_graphs(self) -> Iterator[None]:
        try:
            yield
        except (SpeccError, RuntimeError) as error:
            cause, self._captures = str(error).partition("\n")[0], False
            _log.warning("Cannot capture a CUDA graph (%s), so passes will be slower", cause)
