"""What callers hand to the service, and what it tells them about itself."""

from collections.abc import Callable, Sized
from concurrent.futures import Future
from dataclasses import dataclass, field

from specc.runtime.errors import SpeccError
from specc.runtime.scheduling.answer import Answer, Update
from specc.runtime.scheduling.exchanges import Exchange
from specc.runtime.speculation.decode import Request, Step
from specc.runtime.text.grammar.matcher import Grammar

# Hears of a job by its place among those submitted together, on the service's thread: it must not
# block. A job ends with an update that has a result, or with an error, unless it is cancelled.
Listener = Callable[[int, Update | SpeccError], None]


@dataclass
class Job:
    """A checked request, ready to be submitted once."""

    request: Request
    answer: Answer
    grammar: Grammar | None = None
    exchange: Exchange | None = None  # if it shares only with requests that repeat it
    observer: Callable[[Step], None] = lambda step: None  # called on the service's thread


@dataclass(eq=False)
class Ticket:
    """The jobs that are submitted together. It exists before them, so it can be cancelled early."""

    listener: Listener
    cancelled: bool = False
    # The service's: the unfinished jobs with their places, and how to tell it of a cancellation.
    jobs: dict[Request, tuple[int, Job]] = field(default_factory=dict)
    on_cancel: Callable[["Ticket"], None] = lambda ticket: None
    compiling: Future[None] | None = None  # while the jobs wait for their grammar

    def cancel(self) -> None:
        """Ends the jobs within a step. A finalizer may call it, so it takes no lock of ours."""
        self.cancelled = True
        if compiling := self.compiling:
            compiling.cancel()
        if self.jobs:
            self.on_cancel(self)


@dataclass
class Counts:
    """How things stand, and running totals. A step here is one request's part in a pass."""

    running: int = 0
    waiting: int = 0
    compiling: Sized = ()  # the requests that wait for their grammar, besides those
    pages: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    preemptions: int = 0
    failures: int = 0
    steps: int = 0
    tokens: int = 0
    drafted_nodes: int = 0
    accepted_nodes: int = 0

    def add(self, step: Step) -> None:
        self.steps += 1
        self.tokens += len(step.tokens)
        self.drafted_nodes += len(step.scored) - 1
        self.accepted_nodes += len(step.path) - 1
