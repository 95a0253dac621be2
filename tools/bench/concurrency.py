"""`specc bench --concurrency`: throughput and latency with several requests at a time."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from time import perf_counter

from specc.runtime import SpeccError
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Job, Service
from specc.runtime.speculation.decode import Request
from specc.tools.bench.decoding import BASELINE, must_match, ratio
from specc.tools.bench.report import SAME_OUTPUT, format_table
from specc.tools.prompts.answering import prepare
from specc.tools.prompts.files import PromptLine

DEFAULT_TREES = ("auto",)
_PROMPTS_PER_CLIENT = 2
_LEAST_PROMPTS = 8


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One mode at one concurrency. Times are a request's means, and include its wait."""

    tokens_per_second: float  # of all the clients, prefill included
    speedup: float
    first_token_seconds: float
    seconds_per_token: float  # after the first
    request_seconds: float
    tokens_per_step: float
    nodes_per_step: float
    preemptions: int
    same_output: bool | None


@dataclass(frozen=True, kw_only=True)
class Report:
    hardware: str
    concurrency: dict[int, dict[str, Figures]]  # by clients, then mode


@dataclass
class _Trip:
    """One request's way through a run."""

    job: Job
    sent: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    tokens: int = 0
    steps: int = 0
    nodes: int = 0
    answer: Sequence[int] = ()


class _Run:
    """Clients that each send the next prompt as soon as their last is answered.

    Its clock runs only during its own steps, so that runs can take turns a step at a time.
    """

    def __init__(self, scheduler: Scheduler, jobs: Sequence[Job], clients: int) -> None:
        self.clock = 0.0
        self.scheduler = scheduler
        self.trips = [_Trip(job) for job in jobs]
        self._unsent = deque(self.trips)
        self._open: dict[Request, _Trip] = {}
        for _ in range(clients):
            self._send()

    @property
    def finished(self) -> bool:
        return not self._open

    def step(self) -> None:
        start = perf_counter()
        steps = {request: step for request, step in self.scheduler.step().items() if step}
        updates = {r: self._open[r].job.answer.add(step, r) for r, step in steps.items()}
        self.clock += perf_counter() - start
        for request, step in steps.items():
            trip = self._open[request]
            trip.first_token = trip.first_token or self.clock
            trip.steps += 1
            trip.nodes += len(step.scored) - 1
            if result := updates[request].result:
                trip.ended, trip.answer = self.clock, result.token_ids
                trip.tokens = len(result.token_ids) + (result.finish_reason == "stop")
                self.scheduler.remove(request)
                del self._open[request]
                self._send()

    def _send(self) -> None:
        if self._unsent:
            trip = self._unsent.popleft()
            trip.sent = self.clock
            self._open[trip.job.request] = trip
            self.scheduler.waiting.append(trip.job.request)


def run(
    path: Path,
    lines: Sequence[PromptLine],
    modes: Mapping[str, Options],
    levels: Sequence[int],
    hardware: Hardware,
    cache_tokens: int | None,
    announce: Callable[[str], None],
) -> Report:
    if max(levels) > len(lines):  # to repeat one would let the drafters learn its answer
        raise SpeccError(f"{max(levels)} clients need as many prompts, and there are {len(lines)}")
    if hardware.memory_budget is not None:
        raise SpeccError(
            "--concurrency loads the bundle for each mode, so it keeps no memory budget"
        )
    cache = CacheOptions(cache_tokens, prefix_sharing=False)
    bundle, backend = open_bundle(path, hardware, cache)
    runners = {mode: open_runners(bundle, backend) for mode in modes}
    figures = {}
    for clients in levels:
        count = min(max(clients * _PROMPTS_PER_CLIENT, _LEAST_PROMPTS), len(lines))
        chosen = [lines[index * len(lines) // count] for index in range(count)]
        announce(f"{count} prompts, {clients} at a time")
        runs = {}
        for mode, options in modes.items():
            scheduler = Scheduler(*runners[mode])
            service = Service(bundle, scheduler)
            jobs = [prepare(service, line, options) for line in chosen]
            runs[mode] = _Run(scheduler, jobs, clients)
        while unfinished := [run for run in runs.values() if not run.finished]:
            min(unfinished, key=lambda run: run.clock).step()
        figures[clients] = {
            mode: _figures(
                runs[mode],
                runs[BASELINE],
                backend.cpu is not None and must_match(options, modes[BASELINE]),
            )
            for mode, options in modes.items()
        }
    return Report(hardware=backend.description, concurrency=figures)


def _throughput(run: _Run) -> float:
    return sum(trip.tokens for trip in run.trips) / run.clock


def _figures(run: _Run, baseline: _Run, comparable: bool) -> Figures:
    trips = run.trips
    later_tokens = sum(trip.tokens - 1 for trip in trips)
    later_steps = sum(trip.steps - 1 for trip in trips)
    same = [trip.answer for trip in trips] == [trip.answer for trip in baseline.trips]
    return Figures(
        tokens_per_second=_throughput(run),
        speedup=_throughput(run) / _throughput(baseline),
        first_token_seconds=fmean(trip.first_token - trip.sent for trip in trips),
        seconds_per_token=ratio(sum(t.ended - t.first_token for t in trips), later_tokens),
        request_seconds=fmean(trip.ended - trip.sent for trip in trips),
        tokens_per_step=ratio(later_tokens, later_steps),
        nodes_per_step=ratio(sum(trip.nodes for trip in trips), later_steps),
        preemptions=run.scheduler.preemptions,
        same_output=same if comparable else None,
    )


def format_report(report: Report) -> str:
    header = (
        "clients|tree|tokens/s|speed-up|first token|a token|a request|tokens/step|nodes|preempted"
        "|same output"
    )
    rows = [
        [
            str(clients),
            mode,
            f"{figures.tokens_per_second:.1f}",
            f"{figures.speedup:.2f}x",
            f"{figures.first_token_seconds:.2f} s",
            f"{figures.seconds_per_token * 1e3:.1f} ms",
            f"{figures.request_seconds:.2f} s",
            f"{figures.tokens_per_step:.2f}",
            f"{figures.nodes_per_step:.1f}",
            str(figures.preemptions),
            SAME_OUTPUT[figures.same_output],
        ]
        for clients, modes in report.concurrency.items()
        for mode, figures in modes.items()
    ]
    return f"{report.hardware}\n\n{format_table([header.split('|'), *rows], labels=2)}"
