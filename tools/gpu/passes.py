"""Times whole passes, and each operator in them, on random weights of real models' shapes.

The weights are made on the GPU, so nothing is downloaded or compiled.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specc.compiler.lowering.gpu_packing import quantise_modules
from specc.compiler.lowering.precision import INTEGERS, types_for
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder
from specc.runtime.bundle.contract import decoder_contract
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.buckets import Bindings, Capacity
from specc.runtime.engines.cuda.device import Work
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.torch.graphed import Launcher, TorchDevice, launch_node
from specc.runtime.engines.torch.weights import empty_decoder
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.limits import LARGE_CALLS
from specc.runtime.options import CacheOptions
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import Timer, medians_in_turns, seconds_of

_CACHE = CacheOptions(2048)


@dataclass(frozen=True)
class Setting:
    """The GPU, and the sizes of the timed calls."""

    device: TorchDevice
    kernels: Kernels
    place: torch.device
    tuner: TileTuner | None
    prefix: int = 128
    tree: int = 16
    chunk: int = LARGE_CALLS.prefill_chunk
    rounds: int = 9
    probe_bytes: int = 1 << 30

    def timer(self, work: Work) -> Timer:
        """Returns a timer of the work as one CUDA graph, so that no launch waits for Python."""
        work()
        graph = self.device.capture(work)
        self.device.wait()

        def replay() -> None:
            graph()
            self.device.wait()

        return partial(seconds_of, replay)


class _Node(NamedTuple):
    name: str
    inputs: list[Tensor]
    attributes: dict[str, Any]

    def bytes_read(self) -> float:
        """Counts one slot of a state, and the experts that random rows are expected to choose."""
        rows, chosen = len(self.inputs[0]), self.attributes.get("chosen")
        total = 0.0
        for own in self.inputs:
            if chosen and own.ndim == 3:
                total += own.nbytes * (1 - (1 - chosen / len(own)) ** rows)
            else:
                is_state = own.dtype == torch.float32 or self.name == "Embedding"
                total += own[0].nbytes if is_state else own.nbytes
        return total


class _Recorder(Launcher):
    nodes: list[_Node]

    def emit(
        self, name: str, inputs: list[Tensor], states: Sequence[str], attributes: dict[str, Any]
    ) -> Tensor:
        self.nodes.append(_Node(name, inputs, attributes))
        return super().emit(name, inputs, states, attributes)


class _Model:
    def __init__(self, setting: Setting, entry: ModelEntry, decoder: Decoder) -> None:
        self._setting, self._entry, self._decoder = setting, entry, decoder
        self._passes: dict[int, Callable[[], list[_Node]]] = {}
        pages, device = _CACHE.pages(entry.context_length), setting.device
        capacity = Capacity(pages, entry.context_length, LARGE_CALLS, entry.vocab_size)
        engine = GraphEngine(device, setting.kernels, entry, capacity, self._forward, setting.tuner)
        self._runner = Runner(entry, engine, _CACHE, LARGE_CALLS)
        self._text = KvSequence(self._runner.pool)
        self._runner.prefill(self._text, [0] * setting.prefix)

    def seconds(self, rows: int) -> float:
        """Times a flat tree, or for a chunk's rows a new prompt."""
        tokens = torch.randint(self._entry.vocab_size, [rows]).tolist()
        if rows < self._setting.chunk:
            tree = self._text.extend(tokens, [NO_PARENT, *[0] * (rows - 1)], rows)
            self._text.commit([])
            return seconds_of(self._runner.run, tree)
        prompt = KvSequence(self._runner.pool)
        seconds = seconds_of(self._runner.prefill, prompt, tokens)
        prompt.close()
        return seconds

    def nodes(self, rows: int) -> dict[str, list[_Node]]:
        """Returns each operator's nodes in such a pass, with the tensors that they got."""
        self.seconds(rows)
        by_name = defaultdict(list)
        with self._setting.device.current():
            for node in self._passes[rows]():
                by_name[node.name].append(node)
            self._setting.device.wait()
        return by_name

    def _forward(self, bindings: Bindings) -> Work:
        def run() -> list[_Node]:
            recorder = _Recorder(bindings, self._entry, self._setting.device, self._setting.kernels)
            recorder.nodes = []
            recorder.run(self._decoder)
            return recorder.nodes

        rows, scored, _ = bindings.bucket
        if scored == (rows if rows < self._setting.chunk else 1):
            self._passes[rows] = run
        return run


def _random_decoder(entry: ModelEntry, place: torch.device) -> Decoder:
    decoder, weights = empty_decoder(entry).requires_grad_(False), entry.types["weights"]
    if weights in INTEGERS:
        quantise_modules(decoder, weights)
    decoder.half().to_empty(device=place)
    decoder.rotary_table = decoder.rotary_table.float()
    for name, own in (*decoder.named_parameters(), *decoder.named_buffers()):
        if not own.is_floating_point():
            own.random_(-(2**31), 2**31 - 1)
        elif name.endswith(".scales"):
            own.fill_(1e-3 if weights == "int4" and name.startswith("layers.") else 1e-4)
        else:
            own.normal_(1 if own.ndim == 1 else 0, 0.02)
    return decoder


def read_bandwidth(setting: Setting) -> float:
    """Returns the bytes a second of a plain read, or of a copy if that is faster."""
    with setting.device.current():
        halves = torch.zeros(2, setting.probe_bytes // 4, device=setting.place)
        timers: dict[str, Work] = {"read": halves.sum, "copy": partial(halves[0].copy_, halves[1])}
        seconds = medians_in_turns({n: setting.timer(w) for n, w in timers.items()}, setting.rounds)
    return halves.nbytes / min(seconds.values())


def _with_cublas(nodes: Sequence[_Node]) -> None:
    """Runs only the matmuls of 16-bit nodes, without their norms, activations and residuals."""
    for _, (rows, *others), attributes in nodes:
        gated = not attributes["omitted"] >> 3 & 1
        for weights in others[: 1 + gated]:
            functional.linear(rows, weights)


def _operator_rows(
    setting: Setting, model: _Model, is_plain: bool, bandwidth: float
) -> Iterator[list[str]]:
    def ours(nodes: Sequence[_Node]) -> None:
        for name, inputs, attributes in nodes:
            launch_node(setting.kernels, setting.device.stream, name, inputs, attributes)

    for rows in (1, setting.tree, setting.chunk):
        by_name = model.nodes(rows)
        with setting.device.current():
            timers = {name: setting.timer(partial(ours, own)) for name, own in by_name.items()}
            if is_plain:
                timers["cuBLAS"] = setting.timer(partial(_with_cublas, by_name["Linear"]))
            seconds = medians_in_turns(timers, setting.rounds)
        for name, nodes in by_name.items():
            share = sum(map(_Node.bytes_read, nodes)) / seconds[name] / bandwidth
            versus = seconds["cuBLAS"] / seconds[name] if is_plain and name == "Linear" else 0
            yield [
                *(name, str(rows), f"{seconds[name] * 1e6:,.0f}"),
                "" if name.endswith("Attention") else f"{share:.0%}",
                f"{versus:.2f}" if versus else "",
            ]


def model_report(
    setting: Setting, name: str, architecture: Architecture, weights: str, bandwidth: float
) -> str:
    """In 16 bits, the same weights also run with cuBLAS's matmuls, in turns with ours."""
    types = types_for("torch", weights)
    contract = decoder_contract(architecture, types)
    entry = ModelEntry(
        name=name,
        architecture=architecture,
        types=types,
        contract=contract,
        exact=True,
        graph="",
        weights="",
        tensors={},
    )
    with setting.device.current():
        decoder = _random_decoder(entry, setting.place)
    models = {"ours": _Model(setting, entry, decoder)}
    if is_plain := weights not in INTEGERS:
        models["cuBLAS"] = _Model(setting, replace(entry, exact=False), decoder)
    sizes = (1, setting.tree, setting.chunk)
    timers = {(n, rows): partial(own.seconds, rows) for rows in sizes for n, own in models.items()}
    seconds = medians_in_turns(timers, setting.rounds)

    one_row = models["ours"].nodes(1)
    matmuls = [node for name in ("Linear", "Experts") for node in one_row[name]]
    floor = sum(map(_Node.bytes_read, matmuls)) / bandwidth
    passes = [["rows", "ms", "over one row", "cuBLAS's time over ours"]]
    for rows in sizes:
        own = seconds["ours", rows]
        versus = f"{seconds['cuBLAS', rows] / own:.2f}" if is_plain else ""
        passes.append([str(rows), f"{own * 1e3:.2f}", f"{own / seconds['ours', 1]:.2f}", versus])
    operators = [["operator", "rows", "us", "of the bandwidth", "cuBLAS's time over ours"]]
    operators += _operator_rows(setting, models["ours"], is_plain, bandwidth)
    return (
        f"{name} in {weights}: one row reads its weights at {floor / seconds['ours', 1]:.0%} "
        f"of the bandwidth\n{format_table(passes, labels=1)}\n{format_table(operators, labels=1)}"
    )
