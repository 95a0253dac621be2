"""The live state of a submitted request. Only the runtime and its benchmarks handle it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from specc.runtime.scheduling.answer import Answer
from specc.runtime.scheduling.exchanges import Exchange
from specc.runtime.scheduling.messages import Listener
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.step import Step
from specc.runtime.text.grammar.matcher import Grammar


@dataclass
class Job:
    """One answer to one prompt, checked and ready to run. It can be submitted only once."""

    request: Request
    answer: Answer
    grammar: Grammar | None = None
    exchange: Exchange | None = None  # If set, only repeats of this exchange reuse its pages.
    observer: Callable[[Step], None] = lambda step: None  # It runs on the service's thread.


@dataclass(eq=False)
class Ticket:
    """Tracks the jobs of one request. It can be cancelled even before they are submitted."""

    listener: Listener
    cancelled: bool = False
    # The service sets the rest. `jobs` holds only those that are unfinished.
    jobs: dict[Request, Job] = field(default_factory=dict)
    on_cancel: Callable[["Ticket"], None] = lambda ticket: None
    compiling: Future[None] | None = None  # Set while the jobs wait for their grammar.

    def cancel(self) -> None:
        """Ends the jobs within a step. A finalizer may call it, so it takes no lock of ours."""
        self.cancelled = True
        if compiling := self.compiling:
            compiling.cancel()
        if self.jobs:
            self.on_cancel(self)
