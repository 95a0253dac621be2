"""`specc bench --concurrency`: throughput and latency with several requests at a time."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from time import perf_counter

from specc.runtime import Result, SpeccError
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.runtime.speculation.decode import Request
from specc.tools.bench import decoding
from specc.tools.bench.decoding import BASELINE, decode_totals, must_match, ratio, same_tokens
from specc.tools.bench.report import SAME_OUTPUT, format_table
from specc.tools.prompts.answering import prepare
from specc.tools.prompts.rows import PromptLine

DEFAULT_TREES = ("auto",)
_PROMPTS_PER_CLIENT = 2
_LEAST_PROMPTS = 8


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One mode at one concurrency. Times are a request's means, and include its wait."""

    tokens_per_second: float  # This is for all clients together, prefill included.
    speedup: float
    first_token_seconds: float
    seconds_per_token: float  # This counts from the first token.
    request_seconds: float
    tokens_per_step: float
    nodes_per_step: float
    preemptions: int
    same_output: bool | None


@dataclass(frozen=True, kw_only=True)
class Report:
    hardware: str
    concurrency: dict[int, dict[str, Figures]]  # The keys are the clients, and then the mode.


@dataclass
class _Timed:
    """One request's times, by its run's clock."""

    job: Job
    sent: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    result: Result = field(init=False)


class _Run:
    """Clients that each send the next prompt as soon as their last is answered.

    Its clock runs only during its own steps, so that runs can take turns a step at a time.
    """

    def __init__(self, scheduler: Scheduler, jobs: Sequence[Job], clients: int) -> None:
        self.clock = 0.0
        self.scheduler = scheduler
        self.requests = [_Timed(job) for job in jobs]
        self._unsent = deque(self.requests)
        self._open: dict[Request, _Timed] = {}
        for _ in range(clients):
            self._send()

    @property
    def finished(self) -> bool:
        return not self._open

    def step(self) -> None:
        start = perf_counter()
        updates = {}
        for request, outcome in self.scheduler.step().items():
            if isinstance(outcome, Exception):
                raise outcome
            if outcome:
                updates[request] = self._open[request].job.answer.add(outcome, request)
        self.clock += perf_counter() - start
        for request, update in updates.items():
            timed = self._open[request]
            timed.first_token = timed.first_token or self.clock
            if update.result:
                start = perf_counter()
                self.scheduler.remove(request)  # This may wait for a step in flight.
                self.clock += perf_counter() - start
                timed.ended, timed.result = self.clock, update.result
                del self._open[request]
                self._send()

    def _send(self) -> None:
        if self._unsent:
            timed = self._unsent.popleft()
            timed.sent = self.clock
            self._open[timed.job.request] = timed
            self.scheduler.add(timed.job.request)


def run(
    path: Path,
    lines: Sequence[PromptLine],
    modes: Mapping[str, Options],
    levels: Sequence[int],
    hardware: Hardware,
    cache_tokens: int | None,
    announce: Callable[[str], None],
) -> Report:
    if max(levels) > len(lines):  # A repeated prompt would let the drafters learn its answer.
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
        chosen = decoding.sample(lines, max(clients * _PROMPTS_PER_CLIENT, _LEAST_PROMPTS))
        announce(f"{len(chosen)} prompts, {clients} at a time")
        runs = {}
        for mode, options in modes.items():
            scheduler = Scheduler(*runners[mode])
            service = Service(bundle, scheduler)
            jobs = [prepare(service, line, options) for line in chosen]
            runs[mode] = _Run(scheduler, jobs, clients)
        # A pipeline and a GPU work between steps too, so their runs cannot take turns.
        takes_turns = bundle.manifest.stages == 1 and not runs[BASELINE].scheduler.residents
        while unfinished := [run for run in runs.values() if not run.finished]:
            min(unfinished if takes_turns else unfinished[:1], key=lambda run: run.clock).step()
        exact = {mode: must_match(runners[mode][0], modes[mode], modes[BASELINE]) for mode in modes}
        figures[clients] = {m: _figures(runs[m], runs[BASELINE], exact[m]) for m in modes}
    return Report(hardware=backend.description, concurrency=figures)


def _throughput(run: _Run) -> float:
    return sum(decoding.generated_tokens(timed.result) for timed in run.requests) / run.clock


def _figures(run: _Run, baseline: _Run, comparable: bool) -> Figures:
    requests, results = run.requests, [timed.result for timed in run.requests]
    later_tokens, later_steps, _ = decode_totals(results)
    same = same_tokens(results, [timed.result for timed in baseline.requests])
    return Figures(
        tokens_per_second=_throughput(run),
        speedup=_throughput(run) / _throughput(baseline),
        first_token_seconds=fmean(timed.first_token - timed.sent for timed in requests),
        seconds_per_token=ratio(sum(t.ended - t.first_token for t in requests), later_tokens),
        request_seconds=fmean(timed.ended - timed.sent for timed in requests),
        tokens_per_step=ratio(later_tokens, later_steps),
        nodes_per_step=ratio(sum(r.stats.drafted_nodes for r in results), later_steps),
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
