"""Times a target pass by its rows, beside the two limits of this machine."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from statistics import median
from time import perf_counter

import numpy as np

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.execution.costs import chosen_share
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.speculation.tree import ROOT

_ROWS = (1, 2, 4, 8, 16, 32)
_STREAMS = (1, 2, 4, 8)
_ROUNDS = 15
_PREFIX = 32
_PROBE_BYTES = 512 << 20

Jobs = dict[tuple[str, int], Callable[[], object]]
Scorer = Callable[[Sequence[int]], None]


@dataclass(frozen=True, kw_only=True)
class Roofline:
    pass_seconds: dict[int, float]  # by rows
    # The rest is measured for our CPU operators only.
    memory_bytes_per_second: float | None = None
    one_row_share_of_bandwidth: float | None = None
    peak_products_per_second: float | None = None
    sixteen_row_share_of_peak: float | None = None  # int8 weights only


def measure_roofline(target: Runner, cpu: Cpu | None) -> Roofline:
    """Medians over interleaved rounds. The bandwidth is that of the best number of streams."""
    if cpu is None:
        return Roofline(pass_seconds=measure_passes(target, _ROWS))
    memory = np.ones(_PROBE_BYTES, np.uint8)
    products = cpu.spin_multiplies()
    with _scorer(target) as score:
        jobs: Jobs = {
            **{("read", n): partial(cpu.read_memory, memory, n) for n in _STREAMS},
            **_pass_jobs(score, _ROWS),
            ("multiply", 0): cpu.spin_multiplies,
        }
        seconds = _interleaved_medians(jobs, _ROUNDS)

    bandwidth = _PROBE_BYTES / min(seconds["read", streams] for streams in _STREAMS)
    peak = products / seconds["multiply", 0]
    weights, weight_bytes = _streamed_weights(target.model)
    share_of_peak = 16 * weights / seconds["pass", 16] / peak
    return Roofline(
        pass_seconds={rows: seconds["pass", rows] for rows in _ROWS},
        memory_bytes_per_second=bandwidth,
        one_row_share_of_bandwidth=weight_bytes / seconds["pass", 1] / bandwidth,
        peak_products_per_second=peak,
        sixteen_row_share_of_peak=share_of_peak
        if target.model.types["weights"] == "int8"
        else None,
    )


def measure_passes(target: Runner, sizes: Sequence[int], prefix: int = _PREFIX) -> dict[int, float]:
    """Seconds of a pass, by its rows."""
    with _scorer(target, prefix) as score:
        seconds = _interleaved_medians(_pass_jobs(score, sizes), _ROUNDS)
    return {rows: seconds["pass", rows] for rows in sizes}


def measure_path_costs(target: Runner, widths: Sequence[int]) -> tuple[float, float]:
    """Seconds to score an expanded tree in one pass, and with a pass for each of its paths."""
    parents, level = [NO_PARENT], [ROOT]
    for width in widths:
        start = len(parents)
        parents += [node for node in level for _ in range(width)]
        level = list(range(start, len(parents)))
    chain = range(NO_PARENT, len(widths))
    with _scorer(target) as score:
        jobs: Jobs = {
            ("tree", 0): partial(score, parents),
            ("paths", 0): lambda: [score(chain) for _ in level],
        }
        seconds = _interleaved_medians(jobs, rounds=5)
    return seconds["tree", 0], seconds["paths", 0]


def _pass_jobs(score: Scorer, sizes: Sequence[int]) -> Jobs:
    return {("pass", n): partial(score, [NO_PARENT] + [ROOT] * (n - 1)) for n in sizes}


@contextmanager
def _scorer(target: Runner, prefix: int = _PREFIX) -> Iterator[Scorer]:
    """Gives a function that scores the tree with these parents, after a prefix."""
    rng = np.random.default_rng(0)
    with closing(KvSequence(target.pool)) as sequence:
        target.prefill(sequence, [0] * min(prefix, target.model.context_length // 2))

        def score(parents: Sequence[int]) -> None:
            # Equal tokens would all choose the same experts.
            tokens = rng.integers(target.model.vocab_size, size=len(parents)).tolist()
            target.run(sequence.extend(tokens, parents, len(parents)))
            sequence.commit([])

        yield score


def _interleaved_medians(jobs: Jobs, rounds: int) -> dict[tuple[str, int], float]:
    timings = defaultdict(list)
    for _ in range(rounds):
        for name, job in jobs.items():
            start = perf_counter()
            job()
            timings[name].append(perf_counter() - start)
    return {name: median(samples) for name, samples in timings.items()}


def _streamed_weights(entry: ModelEntry) -> tuple[float, float]:
    """The weights that one row multiplies, and their bytes. Look-up tables are left out."""
    tables = ("rotary_table", "positions.") + (
        () if entry.architecture.tied_embeddings else ("embedding.",)
    )
    streamed = [
        (name, tensor, chosen_share(entry) if ".experts." in name else 1.0)
        for name, tensor in entry.tensors.items()
        if not name.startswith(tables) and ".table." not in name
    ]
    return (
        sum(share * prod(t.shape) for name, t, share in streamed if name.endswith(".values")),
        sum(share * len(t.extent) for _, t, share in streamed),
    )
