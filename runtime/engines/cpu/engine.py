"""The CPU engine: ONNX Runtime, with the operators of plugins_cpu."""

from collections.abc import Sequence
from math import prod
from time import perf_counter

import numpy as np
import onnxruntime

from specc.runtime.bundle.files import Bundle, view
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch, Candidates, Engine, Logits, Scores
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.memory import MemoryPlan
from specc.runtime.engines.offload import DiskStream
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_ROWS, PAGE_SIZE
from specc.runtime.system import allocate


def session_options(cpu: Cpu) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # the operators bring their own pool
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would keep a plan for every shape of tree
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("specc.instruction_set", cpu.instruction_set)
    options.add_session_config_entry("specc.threads", str(cpu.threads))
    options.register_custom_ops_library(cpu.library_path)
    return options


class OnnxRuntimeBackend:
    def __init__(self, cpu: Cpu, plan: MemoryPlan) -> None:
        self.cpu = cpu
        self.plan = plan
        self.description = f"{cpu.instruction_set}, {cpu.threads} threads"

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        return OnnxRuntimeEngine(bundle, model, pages, self.cpu, self.plan.streamed_layers(model))


class OnnxRuntimeEngine:
    def __init__(
        self, bundle: Bundle, model: ModelEntry, pages: int, cpu: Cpu, streamed: Sequence[int]
    ) -> None:
        self.busy_seconds = 0.0
        self._cpu = cpu
        self._model = model
        self.hidden_in, self.hidden_out = np.empty((2, MAX_ROWS, model.hidden_size), np.float32)

        self._stream = DiskStream(bundle, model, streamed) if streamed else None
        arrays = {}
        if self._stream:
            for name, (slot, offset) in self._stream.places.items():
                arrays[name] = view(self._stream.slots[slot][offset:], model.tensors[name])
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
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise SpeccError(f"cannot load {bundle.path / model.graph}: {error}") from error

        shape = (pages, model.kv_heads, 2, PAGE_SIZE, model.head_size)
        dtype = np.dtype({"fp16": "float16", "fp32": "float32"}[model.types["kv"]])
        self._cache = [
            wrap(
                allocate(prod(shape) * dtype.itemsize, False)
                .view(dtype)[: prod(shape)]
                .reshape(shape)
            )
            for _ in range(model.layers)
        ]
        self._binding = self._session.io_binding()
        for layer, kv_pages in enumerate(self._cache):
            self._binding.bind_ortvalue_input(f"kv_pages.{layer}", kv_pages)
            self._binding.bind_ortvalue_output(f"kv_pages_out.{layer}", kv_pages)

    def run(self, batch: Batch) -> Scores:
        model, rows = self._model, len(batch.slots)
        logits = np.empty((len(batch.logit_rows) * model.has_head, model.logit_count), np.float32)
        for name, indices in vars(batch).items():
            self._binding.bind_cpu_input(name, indices)
        if not model.has_embedding:
            self._binding.bind_cpu_input("hidden_in", self.hidden_in[:rows])
        name, output = (
            ("logits", logits) if model.has_head else ("hidden_out", self.hidden_out[:rows])
        )
        self._binding.bind_output(name, "cpu", 0, np.float32, output.shape, output.ctypes.data)
        start = perf_counter()
        if self._stream:
            with self._cpu.before_each_product(self._stream.use_address):
                self._session.run_with_iobinding(self._binding)
            self._stream.end_pass()
        else:
            self._session.run_with_iobinding(self._binding)
        self.busy_seconds += perf_counter() - start
        return HostScores(self._cpu, logits)


class HostScores:
    def __init__(self, cpu: Cpu, logits: Logits) -> None:
        self._cpu = cpu
        self._logits = logits

    def argmax(self, index: int) -> int:
        return int(self._logits[index].argmax())

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        size = min(vocab_size, self._logits.shape[1])
        rows = zip(self._logits, *self._cpu.top_k(self._logits, min(k, size), size), strict=True)
        return [Candidates(tokens, row[tokens], shares) for row, tokens, shares in rows]

    def row(self, index: int) -> Logits:
        logits: Logits = self._logits[index]
        return logits
