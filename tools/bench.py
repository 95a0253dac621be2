"""`specc bench`: incremental, chain and tree decoding of the same prompts, interleaved."""

import resource
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from specc.runtime import Model, Result
from specc.runtime.bundle import Bundle
from specc.runtime.decode import DecodeLoop
from specc.runtime.engines.contract import PAGE_SIZE
from specc.runtime.engines.cpu import Cpu
from specc.runtime.options import Options
from specc.tools.prompt_files import PromptLine, start_all
from specc.tools.roofline import Roofline, measure_roofline

BASELINE = "incremental"
_CHAIN = "1,1,1,1"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One mode on one task. Rates count from the first token on, over the task's prompts."""

    tokens_per_second: float
    tokens_per_step: float
    speedup: float
    first_token_seconds: float
    speedup_with_prefill: float
    same_output: bool


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """Seconds of a mean decode step. Python's share is all that is outside the engines."""

    target: float
    drafter: float
    python: float


@dataclass(frozen=True, kw_only=True)
class Report:
    instruction_set: str
    threads: int
    prompts: int
    trees: dict[str, str]  # by mode, as are the figures
    tasks: dict[str, dict[str, Figures]]
    overall: dict[str, Figures]
    step_seconds: dict[str, StepTime]
    load_seconds: float
    peak_memory_bytes: int
    weight_bytes: int
    peak_kv_bytes: int
    roofline: Roofline


def sample_tasks(lines: Sequence[PromptLine], per_task: int | None) -> list[PromptLine]:
    """Evenly spaced, since a file may be sorted within a task."""
    by_task = defaultdict(list)
    for line in lines:
        by_task[line.task].append(line)
    sample = []
    for group in by_task.values():
        count = min(per_task or len(group), len(group))
        sample += [group[i * len(group) // count] for i in range(count)]
    return sample


def run(
    path: Path,
    lines: Sequence[PromptLine],
    options: Options,
    threads: int | None,
    announce: Callable[[str], None],
) -> Report:
    start = perf_counter()
    bundle, cpu = Bundle(path), Cpu(threads)
    loop = DecodeLoop(bundle, cpu)
    model = Model(bundle, loop)
    load_seconds = perf_counter() - start

    trees = {BASELINE: "off", **({"chain": _CHAIN} if loop.drafter else {}), "tree": options.tree}
    streams = {mode: start_all(model, lines, replace(options, tree=t)) for mode, t in trees.items()}
    results: dict[str, list[Result]] = {mode: [] for mode in trees}
    engine_seconds = {mode: np.zeros(2) for mode in trees}
    modes = deque(trees)
    for index, line in enumerate(lines):
        announce(f"[{index + 1}/{len(lines)}] {line.task}")
        for mode in modes:
            before = _decode_seconds(loop)
            results[mode].append(streams[mode][index].result())
            engine_seconds[mode] += _decode_seconds(loop) - before
        modes.rotate()  # so that no mode always runs first

    def figures(task: str | None) -> dict[str, Figures]:
        chosen = [task in (None, line.task) for line in lines]
        baseline = list(compress(results[BASELINE], chosen))
        return {mode: _figures(list(compress(results[mode], chosen)), baseline) for mode in trees}

    runners = [runner for runner in (loop.target, loop.drafter) if runner]
    return Report(
        instruction_set=cpu.instruction_set,
        threads=cpu.threads,
        prompts=len(lines),
        trees=trees,
        tasks={task: figures(task) for task in dict.fromkeys(line.task for line in lines)},
        overall=figures(None),
        step_seconds={mode: _step_time(results[mode], *engine_seconds[mode]) for mode in trees},
        load_seconds=load_seconds,
        peak_memory_bytes=_peak_memory(),  # before the roofline allocates its own
        weight_bytes=sum(bundle.manifest.files[r.model.weights].size for r in runners),
        peak_kv_bytes=sum(r.pool.peak * PAGE_SIZE * r.model.kv_bytes_per_token for r in runners),
        roofline=measure_roofline(loop.target, cpu),
    )


def _decode_seconds(loop: DecodeLoop) -> NDArray[np.float64]:
    return np.array([r.decode_seconds if r else 0.0 for r in (loop.target, loop.drafter)])


def _figures(results: Sequence[Result], baseline: Sequence[Result]) -> Figures:
    tokens, steps, seconds = decode_totals(results)
    first_token = fmean(r.stats.prefill_seconds for r in results)
    return Figures(
        tokens_per_second=ratio(tokens, seconds),
        tokens_per_step=ratio(tokens, steps),
        speedup=ratio(decode_totals(baseline)[2], seconds),
        first_token_seconds=first_token,
        speedup_with_prefill=ratio(_total_seconds(baseline), _total_seconds(results)),
        same_output=[r.token_ids for r in results] == [r.token_ids for r in baseline],
    )


def _total_seconds(results: Sequence[Result]) -> float:
    return sum(r.stats.prefill_seconds + r.stats.decode_seconds for r in results)


def _step_time(results: Sequence[Result], target: float, drafter: float) -> StepTime:
    _, steps, seconds = decode_totals(results)
    return StepTime(
        target=ratio(target, steps),
        drafter=ratio(drafter, steps),
        python=ratio(seconds - target - drafter, steps),
    )


def decode_totals(results: Sequence[Result]) -> tuple[int, int, float]:
    """Tokens, steps and seconds after each answer's first token. An end token counts as one."""
    return (
        sum(r.stats.new_tokens + (r.finish_reason == "stop") - 1 for r in results),
        sum(r.stats.target_steps - 1 for r in results),
        sum(r.stats.decode_seconds for r in results),
    )


def ratio(amount: float, unit: float) -> float:
    """0 where there was nothing to measure, as when every answer is one token long."""
    return float(amount / unit) if unit else 0.0


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
