"""`specc bench`: incremental, chain and tree decoding of the same prompts, interleaved."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product
from pathlib import Path
from statistics import fmean
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from specc.runtime import Result, Stream
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import Runner, open_runners
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.system import disk_bytes_read, peak_memory
from specc.tools.bench.roofline import Roofline, measure_path_costs, measure_roofline
from specc.tools.bench.timing import rotations
from specc.tools.prompts.answering import prepare
from specc.tools.prompts.rows import PromptLine

BASELINE = "off"
DEFAULT_TREES = ("1,1,1,1", "auto")


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One mode on one task. Rates count from the first token on, over the task's prompts."""

    tokens_per_second: float
    tokens_per_step: float
    nodes_per_step: float
    speedup: float
    first_token_seconds: float
    speedup_with_prefill: float
    same_output: bool | None  # It is None where sampling or rounding may change the output.


@dataclass(frozen=True, kw_only=True)
class StepTime:
    """The seconds of a mean decode step. Python's share is all that is outside the engines."""

    target: float
    drafter: float
    python: float
    masks: float  # Grammar masks are a part of Python's share.


@dataclass(frozen=True, kw_only=True)
class Report:
    hardware: str
    instruction_set: str | None  # This and `threads` are set only for specc's CPU operators.
    threads: int | None
    prompts: int
    tasks: dict[str, dict[str, Figures]]  # The keys are the task, and then the mode.
    overall: dict[str, Figures]
    step_seconds: dict[str, StepTime]
    load_seconds: float
    peak_memory_bytes: int
    weight_bytes: int
    peak_kv_bytes: int
    streamed_bytes: int  # The bytes of weights that each pass of the target streams.
    disk_bytes_per_pass: float  # This is the operating system's count.
    roofline: Roofline
    path_seconds: dict[str, tuple[float, float]]  # A fixed tree in one pass, and path by path.


def sample_tasks(lines: Sequence[PromptLine], per_task: int | None) -> list[PromptLine]:
    by_task = defaultdict(list)
    for line in lines:
        by_task[line.task].append(line)
    return [line for group in by_task.values() for line in sample(group, per_task or len(group))]


def sample(lines: Sequence[PromptLine], most: int) -> list[PromptLine]:
    """Picks evenly spaced lines, since a file may be sorted."""
    count = min(most, len(lines))
    return [lines[index * len(lines) // count] for index in range(count)]


def modes_for(
    options: Options, trees: Sequence[str], verifiers: Sequence[str]
) -> dict[str, Options]:
    """Returns the baseline and each tree under each verifier, by their names in the report."""
    modes = {BASELINE: replace(options, tree="off")}
    for tree, verify in product(trees, verifiers):
        name = f"{tree} {verify}" if len(verifiers) > 1 else tree
        modes[name] = replace(options, tree=tree, verify=verify)
    return modes


def run(
    path: Path,
    lines: Sequence[PromptLine],
    modes: Mapping[str, Options],
    hardware: Hardware,
    time_paths: bool,
    announce: Callable[[str], None],
) -> Report:
    start = perf_counter()
    bundle, backend = open_bundle(path, hardware)
    runners = open_runners(bundle, backend)
    target = runners[0]
    # Each mode has its own service, so that none learns the answers from another's run.
    services = {mode: Service(bundle, Scheduler(*runners)) for mode in modes}
    load_seconds = perf_counter() - start

    for mode, options in modes.items():
        for line in lines:  # A bad prompt is refused before any is timed.
            prepare(services[mode], line, replace(options, **line.structure))
    results: dict[str, list[Result]] = {mode: [] for mode in modes}
    engine_seconds = {mode: np.zeros(len(runners)) for mode in modes}
    orders, read_before = rotations(modes), disk_bytes_read()
    for index, line in enumerate(lines):
        announce(f"[{index + 1}/{len(lines)}] {line.task}")
        for mode in next(orders):
            result, seconds = _answer(services[mode], runners, line, modes[mode])
            results[mode].append(result)
            engine_seconds[mode] += seconds
    disk_bytes = disk_bytes_read() - read_before
    streamed = backend.plan.streamed_layers(target.model)
    whole_and_resident = hardware.memory_budget is None and bundle.manifest.world_size == 1

    def figures(task: str | None) -> dict[str, Figures]:
        chosen = [task in (None, line.task) for line in lines]
        baseline = list(compress(results[BASELINE], chosen))
        exact = {mode: must_match(target, modes[mode], modes[BASELINE]) for mode in modes}
        return {m: _figures(list(compress(results[m], chosen)), baseline, exact[m]) for m in modes}

    return Report(
        hardware=backend.description,
        instruction_set=backend.cpu.instruction_set if backend.cpu else None,
        threads=backend.cpu.threads if backend.cpu else None,
        prompts=len(lines),
        tasks={task: figures(task) for task in dict.fromkeys(line.task for line in lines)},
        overall=figures(None),
        step_seconds={mode: _step_time(results[mode], engine_seconds[mode]) for mode in modes},
        load_seconds=load_seconds,
        peak_memory_bytes=peak_memory(),  # The roofline's own memory must not count.
        weight_bytes=sum(bundle.manifest.files[r.model.weights].size for r in runners),
        peak_kv_bytes=sum(r.pool.peak * PAGE_SIZE * r.model.kv_bytes_per_token for r in runners),
        streamed_bytes=sum(len(target.model.layer_extent(layer)) for layer in streamed),
        disk_bytes_per_pass=disk_bytes / target.passes,
        roofline=measure_roofline(target, backend.cpu if whole_and_resident else None),
        path_seconds={
            mode: measure_path_costs(target, options.widths)
            for mode, options in modes.items()
            if time_paths and options.widths
        },
    )


def _answer(
    service: Service, runners: Sequence[Runner], line: PromptLine, options: Options
) -> tuple[Result, NDArray[np.float64]]:
    """Returns the answer, and each engine's busy time after the first token."""
    job, busy = prepare(service, line, replace(options, **line.structure)), []
    job.observer = lambda step: busy.append([runner.engine.busy_seconds for runner in runners])
    return Stream(service, job).result(), np.subtract(busy[-1], busy[0])


def must_match(target: Runner, options: Options, baseline: Options) -> bool:
    seeded = options.seed is not None and options.method == baseline.method == "coupled"
    return target.engine.exact and (seeded or options.method == "greedy")


def same_tokens(results: Sequence[Result], others: Sequence[Result]) -> bool:
    return [result.token_ids for result in results] == [other.token_ids for other in others]


def generated_tokens(result: Result) -> int:
    """Counts the answer's tokens, including its end token."""
    return result.stats.new_tokens + (0 if result.finish_reason == "length" else 1)


def _figures(results: Sequence[Result], baseline: Sequence[Result], comparable: bool) -> Figures:
    tokens, steps, seconds = decode_totals(results)
    baseline_tokens, _, baseline_seconds = decode_totals(baseline)
    return Figures(
        tokens_per_second=ratio(tokens, seconds),
        tokens_per_step=ratio(tokens, steps),
        nodes_per_step=ratio(sum(r.stats.drafted_nodes for r in results), steps),
        speedup=ratio(tokens * baseline_seconds, baseline_tokens * seconds),
        first_token_seconds=fmean(r.stats.prefill_seconds for r in results),
        speedup_with_prefill=_rate_with_prefill(results) / _rate_with_prefill(baseline),
        same_output=same_tokens(results, baseline) if comparable else None,
    )


def _rate_with_prefill(results: Sequence[Result]) -> float:
    seconds = sum(r.stats.prefill_seconds + r.stats.decode_seconds for r in results)
    return sum(map(generated_tokens, results)) / seconds


def _step_time(results: Sequence[Result], engines: NDArray[np.float64]) -> StepTime:
    target, drafter = engines[0], engines[1:].sum()
    drafter -= sum(result.stats.draft_prefill_seconds for result in results)
    _, steps, seconds = decode_totals(results)
    return StepTime(
        target=ratio(target, steps),
        drafter=ratio(drafter, steps),
        python=ratio(seconds - target - drafter, steps),
        masks=ratio(sum(result.stats.mask_seconds for result in results), steps),
    )


def decode_totals(results: Sequence[Result]) -> tuple[int, int, float]:
    """Sums the tokens, steps and seconds that came after each answer's first token.

    A draft model's reading of the prompt counts as prefill, although it follows that token.
    """
    return (
        sum(generated_tokens(r) - 1 for r in results),
        sum(r.stats.target_steps - 1 for r in results),
        sum(r.stats.decode_seconds - r.stats.draft_prefill_seconds for r in results),
    )


def ratio(amount: float, unit: float) -> float:
    """Divides, or returns 0 if there was nothing to measure, as with one-token answers."""
    return float(amount / unit) if unit else 0.0
