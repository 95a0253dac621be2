"""Gives each runtime a process of its own, and has them answer each question in turn."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Any

from specc.tools.bench.timing import rotations
from specc.tools.compare.peer import Entry, Question, Runtime, Timing
from specc.tools.compare.quality import Passage, Quality

_runtime = Runtime()  # In a worker process, this is the loaded runtime.


@dataclass(kw_only=True)
class Outcome:
    peer: str
    weights: str
    setting: str
    timings: list[Timing] = field(default_factory=list)  # There is one for each question.
    peak_memory_bytes: int = 0
    quality: Quality | None = None


def take_turns(
    entries: Sequence[Entry],
    warm_up: Question,
    questions: Sequence[Question],
    passage: Passage,
    announce: Callable[[str], None],
) -> list[Outcome]:
    outcomes = [Outcome(peer=e.peer, weights=e.weights, setting=e.setting) for e in entries]
    with ExitStack() as stack:
        workers = []
        for entry in entries:
            announce(f"Loading {entry.peer}, {entry.weights}, {entry.setting}")
            workers.append(stack.enter_context(_worker(entry)))
            workers[-1]("answer", warm_up)
        orders = rotations(zip(workers, outcomes, strict=True))
        for number, question in enumerate(questions, 1):
            announce(f"[{number}/{len(questions)}] {question.task}")
            for ask, outcome in next(orders):
                outcome.timings.append(ask("answer", question))
        for entry, ask, outcome in zip(entries, workers, outcomes, strict=True):
            outcome.peak_memory_bytes = ask("peak_memory")
            if entry.scored and passage.windows:
                announce(f"Scoring {entry.peer}, {entry.weights}")
                outcome.quality = ask("quality", passage)
    return outcomes


@contextmanager
def _worker(entry: Entry) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls a method of the runtime, by its name."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:

        def ask(method: str, *arguments: object) -> Any:
            return process.submit(_call, method, *arguments).result()

        try:
            process.submit(_load, entry).result()
            yield ask
        finally:
            with suppress(RuntimeError):  # The process may have died.
                ask("close")


def _load(entry: Entry) -> None:
    global _runtime
    _runtime = entry.load()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_runtime, method)(*arguments)
