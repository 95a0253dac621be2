"""Runs the scheduler on a thread of its own, for callers on any number of others."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.loading import open_bundle
from specc.runtime.errors import QueueFullError, SpeccError, UnavailableError
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.answer import Answer, Update
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation.decode import Request, Step
from specc.runtime.system import after_fork
from specc.runtime.text.prompts import Prompt, PromptEncoder

# Hears of a job by its place among those submitted together, on the service's thread: it must not
# block. A job ends with an update that has a result, or with an error, unless it is cancelled.
Listener = Callable[[int, Update | SpeccError], None]


@dataclass
class Job:
    """A checked request, ready to be submitted once."""

    request: Request
    answer: Answer
    observer: Callable[[Step], None] = lambda step: None  # called on the service's thread


@dataclass
class _Entry:
    """A submitted job."""

    job: Job
    index: int
    listener: Listener
    cancelled: threading.Event


@dataclass
class Counts:
    """How things stand, and running totals. A step here is one request's part in a pass."""

    running: int = 0
    waiting: int = 0
    pages: int = 0
    pages_in_use: int = 0
    pages_cached: int = 0
    preemptions: int = 0
    steps: int = 0
    tokens: int = 0
    drafted_nodes: int = 0
    accepted_nodes: int = 0

    def add(self, step: Step) -> None:
        self.steps += 1
        self.tokens += len(step.tokens)
        self.drafted_nodes += len(step.scored) - 1
        self.accepted_nodes += len(step.path) - 1


class Service:
    """The thread lives only while there is work, so an idle model needs no closing."""

    def __init__(self, bundle: Bundle, scheduler: Scheduler, max_queue: int | None = None) -> None:
        text = bundle.manifest.text
        self.tokenizer = bundle.tokenizer
        self.context_length = scheduler.target.context_length
        self.counts = Counts(pages=scheduler.target.pool.pages)
        self.failure: str | None = None  # why it takes no more jobs
        self._encoder = PromptEncoder(self.tokenizer, text, self.context_length)
        self._stop_tokens = frozenset(text.stop_token_ids)
        self._max_queue = max_queue
        self._active: dict[Request, _Entry] = {}  # the thread's own
        self._lock = threading.Lock()  # for `failure`, `counts.waiting` and all below
        self._scheduler: Scheduler | None = scheduler
        self._inbox: list[_Entry] = []
        self._thread: threading.Thread | None = None
        _services.add(self)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        hardware: Hardware,
        cache: CacheOptions,
        max_queue: int | None = None,
    ) -> "Service":
        bundle, backend = open_bundle(path, hardware, cache)
        return cls(bundle, Scheduler(*open_runners(bundle, backend)), max_queue)

    def prepare(self, prompt: Prompt, options: Options) -> Job:
        """All bad input raises here."""
        with self._lock:
            scheduler = self._live_scheduler()
        tokens = self._encoder.encode(prompt, options.raw)
        answer = Answer(self.tokenizer, self._stop_tokens, tokens, options)
        return Job(scheduler.request(tokens, options), answer)

    def submit(self, jobs: Sequence[Job], listener: Listener) -> threading.Event:
        """Queues all of them, or none. Setting the event cancels them within a step."""
        cancelled = threading.Event()
        with self._lock:
            scheduler = self._live_scheduler()
            if self._max_queue is not None and self.counts.waiting >= self._max_queue:
                raise QueueFullError(f"{self.counts.waiting} requests are waiting; try again later")
            if self._thread is None:
                thread = threading.Thread(
                    target=self._serve, args=[scheduler], name="specc", daemon=True
                )
                thread.start()
                self._thread = thread
            self._inbox += [_Entry(job, i, listener, cancelled) for i, job in enumerate(jobs)]
            self.counts.waiting += len(jobs)
        return cancelled

    def close(self) -> None:
        """Ends every job with an error, and lets go of the engines."""
        with self._lock:
            self.failure = self.failure or "the model is closed; load it again"
            self._scheduler, thread = None, self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def restart_after_fork(self) -> None:
        """A child has none of its parent's threads, so work that was under way is lost to it."""
        self._lock, self._thread = threading.Lock(), None
        if self._active or self._inbox:
            self.failure, self._scheduler = "the model was busy at the fork; load it again", None
            self._fail_all()

    def _live_scheduler(self) -> Scheduler:
        if self._scheduler is None:
            raise UnavailableError(self.failure)
        return self._scheduler

    def _serve(self, scheduler: Scheduler) -> None:
        try:
            while self._take_inbox(scheduler):
                self._step(scheduler)
        except BaseException as error:  # whatever it is, nobody may be left waiting
            failure = str(error)
            if not isinstance(error, SpeccError):
                logging.getLogger("specc").exception("the engine failed")
                failure = f"the engine failed ({error!r:.300}); load the model again"
            with self._lock:
                self.failure = failure
                self._scheduler = None
                self._fail_all()

    def _take_inbox(self, scheduler: Scheduler) -> bool:
        """Returns whether there is work. If not, the thread must end."""
        with self._lock:
            if self._scheduler is None:
                self._fail_all()
                return False
            for entry in self._inbox:
                self._active[entry.job.request] = entry
                scheduler.waiting.append(entry.job.request)
            self._inbox = []
            for request in [r for r, entry in self._active.items() if entry.cancelled.is_set()]:
                self._remove(scheduler, request)
            self._count(scheduler)
            if not self._active:
                self._thread = None
            return bool(self._active)

    def _step(self, scheduler: Scheduler) -> None:
        start = perf_counter()
        updates = []
        for request, step in scheduler.step().items():
            entry = self._active[request]
            entry.job.answer.start(start)
            if step is None:
                continue
            entry.job.observer(step)
            self.counts.add(step)
            updates.append((entry, entry.job.answer.add(step, request)))
        with self._lock:  # first, so that whoever gets a result finds its pages free
            for entry, update in updates:
                if update.result is not None:
                    self._remove(scheduler, entry.job.request)
            self._count(scheduler)
        for entry, update in updates:
            entry.listener(entry.index, update)

    def _remove(self, scheduler: Scheduler, request: Request) -> None:
        scheduler.remove(request)
        del self._active[request]

    def _count(self, scheduler: Scheduler) -> None:
        counts, pool = self.counts, scheduler.target.pool
        counts.running = len(scheduler.running)
        counts.waiting = len(scheduler.waiting) + len(self._inbox)
        counts.pages_in_use, counts.pages_cached = pool.in_use, pool.cached
        counts.preemptions = scheduler.preemptions

    def _fail_all(self) -> None:
        entries, self._active, self._inbox = [*self._active.values(), *self._inbox], {}, []
        self.counts.running = self.counts.waiting = 0
        for entry in entries:
            entry.listener(entry.index, UnavailableError(self.failure))


_services: weakref.WeakSet[Service] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A thread that is inside an engine when the interpreter ends would abort the process."""
    for service in list(_services):
        service.close()


def _restart_all() -> None:
    for service in list(_services):
        service.restart_after_fork()


after_fork(_restart_all)
