"""Times the target's pass at several sizes, against the machine's bandwidth and compute peaks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from time import perf_counter

import numpy as np

from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.execution.costs import chosen_share
from specc.runtime.execution.runner import Runner
from specc.runtime.execution.sequence import NO_PARENT, KvSequence
from specc.runtime.speculation.tree import ROOT
from specc.tools.bench.timing import Timer, medians_in_turns, seconds_of

_ROWS = (1, 2, 4, 8, 16, 32)
_STREAMS = (1, 2, 4, 8)
_ROUNDS = 15
_PREFIX = 32
_PROBE_BYTES = 512 << 20


@dataclass(frozen=True, kw_only=True)
class Roofline:
    pass_seconds: dict[int, float]  # The keys are the numbers of rows.
    # The rest is measured only for specc's CPU operators.
    memory_bytes_per_second: float | None = None
    one_row_share_of_bandwidth: float | None = None
    peak_products_per_second: float | None = None
    sixteen_row_share_of_peak: float | None = None  # Only int8 weights have it.


def measure_roofline(target: Runner, cpu: Cpu | None) -> Roofline:
    """Takes medians over interleaved rounds. The bandwidth is the best of several read patterns."""
    if cpu is None:
        return Roofline(pass_seconds=measure_passes(target, _ROWS))
    memory = np.ones(_PROBE_BYTES, np.uint8)
    products = cpu.spin_multiplies()
    with pass_timer(target) as score:
        timers: dict[tuple[str, int], Timer] = {
            **{("read", n): partial(seconds_of, cpu.read_memory, memory, n) for n in _STREAMS},
            **{("pass", rows): partial(score, _flat_tree(rows)) for rows in _ROWS},
            ("multiply", 0): partial(seconds_of, cpu.spin_multiplies),
        }
        seconds = medians_in_turns(timers, _ROUNDS)

    bandwidth = _PROBE_BYTES / min(seconds["read", streams] for streams in _STREAMS)
    peak = products / seconds["multiply", 0]
    weights, weight_bytes = _streamed_weights(target.model)
    share_of_peak = 16 * weights / seconds["pass", 16] / peak
    is_int8 = target.model.types["weights"] == "int8"
    return Roofline(
        pass_seconds={rows: seconds["pass", rows] for rows in _ROWS},
        memory_bytes_per_second=bandwidth,
        one_row_share_of_bandwidth=weight_bytes / seconds["pass", 1] / bandwidth,
        peak_products_per_second=peak,
        sixteen_row_share_of_peak=share_of_peak if is_int8 else None,
    )


def measure_passes(target: Runner, sizes: Sequence[int], prefix: int = _PREFIX) -> dict[int, float]:
    """Returns the median seconds of a pass, for each number of rows."""
    with pass_timer(target, prefix) as score:
        return medians_in_turns({n: partial(score, _flat_tree(n)) for n in sizes}, _ROUNDS)


def measure_path_costs(target: Runner, widths: Sequence[int]) -> tuple[float, float]:
    """Times a fixed tree when scored in one pass, and when scored with a pass for each path."""
    parents, level = [NO_PARENT], [ROOT]
    for width in widths:
        start = len(parents)
        parents += [node for node in level for _ in range(width)]
        level = list(range(start, len(parents)))
    chain = range(NO_PARENT, len(widths))
    with pass_timer(target) as score:
        timers = {"tree": lambda: score(parents), "paths": lambda: sum(score(chain) for _ in level)}
        seconds = medians_in_turns(timers, rounds=5)
    return seconds["tree"], seconds["paths"]


def _flat_tree(rows: int) -> list[int]:
    return [NO_PARENT] + [ROOT] * (rows - 1)


@contextmanager
def pass_timer(target: Runner, prefix: int = _PREFIX) -> Iterator[Callable[..., float]]:
    """Gives a function that times a pass over the tree with these parents, after a prefix."""
    rng = np.random.default_rng(0)
    with closing(KvSequence(target.pool)) as sequence:
        target.prefill(sequence, [0] * min(prefix, target.model.context_length // 2))

        def score(parents: Sequence[int], accepted: Sequence[int] = ()) -> float:
            # Equal tokens would all choose the same experts.
            tokens = rng.integers(target.model.vocab_size, size=len(parents)).tolist()
            start = perf_counter()
            target.run(sequence.extend(tokens, parents, len(parents)))
            sequence.commit(accepted)
            return perf_counter() - start

        yield score


def _streamed_weights(entry: ModelEntry) -> tuple[float, float]:
    """Counts the weights that one row multiplies, and their bytes. Lookup tables are left out."""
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
