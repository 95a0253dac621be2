"""The CPU engine: ONNX Runtime, with the operators of plugins_cpu."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from math import prod
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from typing_extensions import Self

from specc.runtime.bundle.contract import (
    FEATURE_PAGES,
    FEATURES_IN,
    FEATURES_OUT,
    HIDDEN,
    LOGITS,
    Sizes,
    TensorSpec,
    state_sizes,
)
from specc.runtime.bundle.files import Bundle, checksum, view
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import NO_FEATURES, Batch, Engine
from specc.runtime.engines.cpu.experts import ExpertCache
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.features import FeaturePages, feature_shape
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.engines.offload import DiskStream
from specc.runtime.engines.scores import Candidates, Features, Logits, Scores, best_token
from specc.runtime.engines.state_memory import HostMemory, StateMemory
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_ROWS
from specc.runtime.system import allocate, map_file


def session_options(cpu: Cpu) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Our operators have their own thread pool.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Nodes run in the file's order, so that a streamed layer's matmuls stay together.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.enable_mem_pattern = False  # It would keep a memory plan for every shape of tree.
    options.log_severity_level = 4  # Failures arrive as exceptions, so nothing is logged.
    options.add_session_config_entry("specc.instruction_set", cpu.instruction_set)
    options.add_session_config_entry("specc.threads", str(cpu.threads))
    options.register_custom_ops_library(cpu.library_path)
    return options


def _zeros(spec: TensorSpec, sizes: Sizes) -> NDArray[Any]:
    memory = allocate(spec.nbytes(sizes), huge_pages=False)
    return np.ndarray(spec.resolve(sizes), spec.dtype, memory)


class OnnxRuntimeBackend:
    def __init__(self, cpu: Cpu, plan: MemoryPlan) -> None:
        self.cpu = cpu
        self.plan = plan
        self.description = f"{cpu.instruction_set}, {cpu.threads} threads"

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        return OnnxRuntimeEngine(bundle, model, pages, self.cpu, self.plan)


class OnnxRuntimeEngine(Engine):
    exact = True

    def __init__(
        self, bundle: Bundle, model: ModelEntry, pages: int, cpu: Cpu, plan: MemoryPlan
    ) -> None:
        self._cpu = cpu
        self._watch = bundle.watches[model.weights]
        self._contract = contract = model.contract
        sizes = {"rows": MAX_ROWS, **state_sizes(pages)}
        self.hidden = {name: _zeros(spec, sizes) for name, spec in contract.of_kind(HIDDEN).items()}
        if shape := feature_shape(contract, model.architecture.hidden_size, pages):
            memory = allocate(4 * prod(shape), huge_pages=False)
            self.features = FeaturePages(np.ndarray(shape, "f4", memory), memory.ctypes.data, shape)

        self._stream: DiskStream | ExpertCache | None = None
        arrays = {}
        if streamed := plan.streamed_layers(model):
            self._stream = stream = DiskStream(bundle, model, streamed)
            for name, (slot, offset) in stream.places.items():
                arrays[name] = view(stream.slots[slot][offset:], model.tensors[name])
        elif capacity := plan.expert_bytes.get(model.weights):
            self._stream = cache = ExpertCache(bundle, model, capacity)
            arrays = {name: view(held, model.tensors[name]) for name, held in cache.buffers.items()}
        arrays |= bundle.tensors(model, but_for=arrays)
        # The session borrows these, so it makes no copy of the weights.
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        self._weights = {name: wrap(array) for name, array in arrays.items()}
        options = session_options(cpu)
        for name, value in self._weights.items():
            options.add_initializer(name, value)
        try:
            self._session = onnxruntime.InferenceSession(
                bundle.path / model.graph, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise SpeccError(f"cannot load {bundle.path / model.graph}: {error}") from error

        self._arrays = contract.buffers(lambda state: _zeros(state, sizes))
        self._states = {name: wrap(array) for name, array in self._arrays.items()}
        self._binding = self._session.io_binding()
        for name, state in self._states.items():
            self._binding.bind_ortvalue_input(name, state)
            self._binding.bind_ortvalue_output(contract.states[name].output, state)

    def pausing(self, pause: Callable[[], None]) -> AbstractContextManager[None]:
        return self._cpu.before_each_matmul(lambda _: pause())

    def memory(self) -> StateMemory:
        library = checksum([map_file(Path(self._cpu.library_path))])
        arrays = self._arrays | ({FEATURE_PAGES: self.features.array} if self.features else {})
        flat = {name: array.reshape(-1).view(np.uint8) for name, array in arrays.items()}
        return HostMemory(f"onnxruntime {onnxruntime.__version__} {library}", flat)

    def borrow(self, target: Self, places: Sequence[int]) -> None:
        super().borrow(target, places)
        for name in self._contract.borrowed:
            self._states[name] = target._states[name]
            self._binding.bind_ortvalue_input(name, self._states[name])

    def run(self, batch: Batch) -> Scores:
        sizes = {"rows": len(batch.slots), "logit_rows": len(batch.logit_rows)}
        arrays = {name: rows[: sizes["rows"]] for name, rows in self.hidden.items()}
        arrays |= batch.given or self._contract.none_given
        if self._read_features:
            arrays[FEATURES_IN] = self._read_features(batch.index("feature_slots"))
        for name in self._contract.inputs:
            given = arrays[name] if name in arrays else batch.index(name)
            self._binding.bind_cpu_input(name, given)
        for name, spec in self._contract.outputs.items():
            output = arrays.setdefault(name, np.empty(spec.resolve(sizes), spec.dtype))
            self._binding.bind_output(
                name, "cpu", 0, output.dtype, output.shape, output.ctypes.data
            )
        self._watch.require_unchanged()  # Reading a truncated mapping would end the process.
        start = perf_counter()
        if self._stream:
            with self._cpu.before_each_matmul(self._stream.use_address):
                self._session.run_with_iobinding(self._binding)
            self._stream.end_pass()
        else:
            self._session.run_with_iobinding(self._binding)
        self.busy_seconds += perf_counter() - start
        self._watch.require_unchanged()
        if self.features:
            self.features.store(batch.moves, batch.slots, arrays[FEATURES_OUT])
        logits = arrays.get(LOGITS, np.empty((0, 1), np.float32))
        return HostScores(self._cpu, logits, arrays.get(FEATURES_OUT, NO_FEATURES))


class HostScores(Scores):
    def __init__(self, cpu: Cpu, logits: Logits, features: Features = NO_FEATURES) -> None:
        self._cpu = cpu
        self._logits = logits
        self._features = features

    def argmax(self, index: int) -> int:
        return best_token(self._logits[index])

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        size = min(vocab_size, self._logits.shape[1])
        return [*map(Candidates, *self._cpu.top_k(self._logits, min(k, size), size))]

    def row(self, index: int) -> Logits:
        logits: Logits = self._logits[index]
        return logits

    def features(self) -> Features:
        return self._features
