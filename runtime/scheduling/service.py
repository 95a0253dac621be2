"""Runs the scheduler on a thread of its own, for callers on any number of others."""

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from time import perf_counter

from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.loading import open_bundle
from specc.runtime.errors import QueueFullError, SpeccError, UnavailableError, as_failure
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.scheduling.jobs import Job, Ticket
from specc.runtime.scheduling.messages import (
    Counts,
    GenerationRequest,
    Message,
    Queued,
    StreamUpdate,
)
from specc.runtime.scheduling.planner import Planner
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.speculation.decode import Request
from specc.runtime.speculation.step import Step
from specc.runtime.system import after_fork
from specc.runtime.text.prompts import Prompt, PromptEncoder
from specc.runtime.threads import start_thread

_log = logging.getLogger("specc")


class Service:
    """A loaded model that takes jobs. Its thread lives only while there is work."""

    def __init__(
        self,
        bundle: Bundle,
        scheduler: Scheduler,
        max_queue: int | None = None,
        shared_cache: bool = True,
    ) -> None:
        """Without `shared_cache`, requests with no `cache_salt` share no cached prefixes."""
        text = bundle.manifest.text
        self.name = bundle.manifest.target.name
        self.context_length = scheduler.target.context_length
        vision = bundle.manifest.encoder.vision if bundle.manifest.encoder else None
        self.sees = vision is not None
        self.encoder = PromptEncoder(bundle.tokenizer, text, self.context_length, vision)
        self.vocabulary = self.encoder.vocabulary
        self.shared_cache = shared_cache
        self.failure: str | None = None  # Once it takes no more jobs, this says why.
        vocab_size = scheduler.target.model.vocab_size
        self._planner = Planner(self.encoder, vocab_size, text.stop_token_ids, shared_cache)
        self._grammars = self._planner.grammars
        self.counts = Counts(pages=scheduler.target.pool.pages)
        self._max_queue = max_queue
        if max_queue is not None:  # It is a server.
            scheduler.bounds_step_time = True
            for runner in (scheduler.target, *scheduler.drafters):
                runner.warm_cache()
        self._active: dict[Request, Ticket] = {}  # Only the service's thread uses it.
        self._cancelled: deque[Ticket] = deque()
        self._lock = threading.Lock()  # It guards `failure`, `counts.waiting` and all below.
        self._scheduler: Scheduler | None = scheduler
        self._inbox: list[Ticket] = []
        self._waiting_tickets = 0
        self._thread: threading.Thread | None = None
        _services.add(self)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        hardware: Hardware,
        cache: CacheOptions,
        max_queue: int | None = None,
        shared_cache: bool = True,
    ) -> "Service":
        bundle, backend = open_bundle(path, hardware, cache)
        return cls(bundle, Scheduler(*open_runners(bundle, backend)), max_queue, shared_cache)

    def prepare(self, prompt: Prompt, options: Options) -> Job:
        """Makes one prompt's job and waits for its grammar, so that all bad input raises here."""
        encoded = self.encoder.tokenize(self.encoder.render(prompt, options))
        jobs = self.jobs(GenerationRequest([encoded], options))
        compiling = self._compile(jobs)
        try:
            if error := compiling.exception():
                raise as_failure(error)
        finally:
            compiling.cancel()  # Ctrl-C may have ended the wait.
        return jobs[0]

    def jobs(self, request: GenerationRequest) -> list[Job]:
        """Makes a job for each answer. All bad input but a bad grammar raises here."""
        with self._lock:
            scheduler = self._live_scheduler()
        return self._planner.jobs(request, scheduler.request)

    def require_room(self) -> None:
        """Raises if the queue is full, or if the model takes no more jobs."""
        with self._lock:
            self._scheduler_with_room()

    def submit(self, jobs: Sequence[Job], ticket: Ticket) -> None:
        """Queues the jobs as one client, once their grammars are compiled."""
        if all(job.grammar is None or job.grammar.start for job in jobs):
            self._enqueue(jobs, ticket)
            return
        ticket.compiling = compiling = self._compile(jobs)
        compiling.add_done_callback(partial(self._enqueue_compiled, jobs, ticket))
        if ticket.cancelled:
            compiling.cancel()

    def current_counts(self) -> Counts:
        """Returns a copy, in which requests that wait for their grammar count as waiting too."""
        return replace(self.counts, waiting=self.counts.waiting + len(self._grammars.pending))

    def close(self) -> None:
        """Ends every job with an error, saves what is due to the disk, and frees the engines."""
        with self._lock:
            self.failure = self.failure or "the model is closed; load it again"
            self._scheduler, thread = None, self._thread
        self._grammars.close(UnavailableError(self.failure))
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def restart_after_fork(self) -> None:
        """Resets a forked child, which has no threads and so cannot finish its parent's jobs."""
        self._lock, self._thread = threading.Lock(), None
        self._grammars.restart()
        if self._active or self._inbox:
            self.failure, self._scheduler = "the model was busy at the fork; load it again", None
            self._fail_all()

    def _compile(self, jobs: Sequence[Job]) -> Future[None]:
        """Starts to compile the jobs' grammars. Meanwhile they take a place in the queue."""
        grammars = dict.fromkeys(job.grammar for job in jobs if job.grammar)
        with self._lock:
            self._live_scheduler()
            room = None if self._max_queue is None else self._max_queue - self._waiting_tickets
            return self._grammars.compile([*grammars], room)

    def _enqueue(self, jobs: Sequence[Job], ticket: Ticket) -> None:
        with self._lock:
            scheduler = self._scheduler_with_room()
            if self._thread is None:
                self._thread = start_thread(partial(self._serve, scheduler), "specc")
            ticket.on_cancel = self._cancelled.append
            ticket.jobs = {job.request: job for job in jobs}
            self._inbox.append(ticket)
            self._waiting_tickets += 1
            self.counts.waiting += len(jobs)
            _tell(ticket, Queued())  # The lock keeps the first update from overtaking it.

    def _enqueue_compiled(self, jobs: Sequence[Job], ticket: Ticket, done: Future[None]) -> None:
        ticket.compiling = None
        try:
            if not done.cancelled():
                done.result()
                self._enqueue(jobs, ticket)
        except Exception as error:
            _tell(ticket, as_failure(error))

    def _live_scheduler(self) -> Scheduler:
        if self._scheduler is None:
            raise UnavailableError(self.failure)
        return self._scheduler

    def _scheduler_with_room(self) -> Scheduler:
        scheduler, waiting = self._live_scheduler(), self._waiting_tickets
        if self._max_queue is not None and waiting >= self._max_queue:
            raise QueueFullError(f"{waiting} requests are waiting; try again later")
        return scheduler

    def _serve(self, scheduler: Scheduler) -> None:
        try:
            while self._take_inbox(scheduler):
                if self._active:
                    self._step(scheduler)
                if disk := scheduler.target.disk:
                    disk.save_some(is_idle=not self._active)
        except BaseException as error:  # Whatever it is, no caller may be left waiting.
            failure = str(error)
            if not isinstance(error, SpeccError):
                _log.exception("the engine failed")
                failure = f"the engine failed ({error!r:.300}); load the model again"
            with self._lock:
                self.failure = failure
                self._scheduler = None
                self._fail_all()

    def _take_inbox(self, scheduler: Scheduler) -> bool:
        """Takes in new and cancelled jobs, and returns whether there is work for the thread."""
        with self._lock:
            if self._scheduler is None:
                self._fail_all()
                scheduler.drain()
                return _is_saving(scheduler)
            for ticket in self._inbox:
                if ticket.cancelled:
                    ticket.jobs = {}
                else:
                    self._active |= dict.fromkeys(ticket.jobs, ticket)
                    scheduler.add(*ticket.jobs)
            self._inbox = []
            while self._cancelled:
                for request in list(self._cancelled.popleft().jobs):
                    self._remove(scheduler, request)
            self._count(scheduler)
            if not (has_work := bool(self._active) or _is_saving(scheduler)):
                self._thread = None
            return has_work

    def _step(self, scheduler: Scheduler) -> None:
        start, updates = perf_counter(), []
        for request, outcome in scheduler.step().items():
            ticket = self._active.get(request)  # It has none if it failed while being removed.
            if ticket and (update := self._update(ticket.jobs[request], outcome, start)):
                updates.append((request, ticket, update))
        with self._lock:  # This goes first, so that whoever gets a result finds its pages free.
            for request, _, update in updates:
                if isinstance(update, SpeccError) or update.result is not None:
                    self._remove(scheduler, request)
            self._count(scheduler)
        for _, ticket, update in updates:
            _tell(ticket, update)

    def _update(
        self, job: Job, outcome: Step | Exception | None, start: float
    ) -> StreamUpdate | SpeccError | None:
        try:
            if isinstance(outcome, Exception):
                raise outcome
            job.answer.start(start)
            if outcome is None:
                return None
            job.observer(outcome)
            self._count_step(outcome)
            update = job.answer.add(outcome, job.request)
            if update.result and job.exchange:  # This must precede the chat's next turn.
                job.exchange.finish(update.result)
            return update
        except Exception as error:
            self.counts.failures += 1
            return as_failure(error)

    def _remove(self, scheduler: Scheduler, request: Request) -> None:
        scheduler.remove(request)
        del self._active.pop(request).jobs[request]

    def _count_step(self, step: Step) -> None:
        self.counts.steps += 1
        self.counts.tokens += len(step.tokens)
        self.counts.drafted_nodes += step.rows - 1
        self.counts.accepted_nodes += len(step.tokens) - 1

    def _count(self, scheduler: Scheduler) -> None:
        counts, pool = self.counts, scheduler.target.pool
        counts.running = len(scheduler.running)
        counts.waiting = scheduler.waiting + sum(len(ticket.jobs) for ticket in self._inbox)
        counts.pages_in_use, counts.pages_cached = pool.in_use, pool.cached
        counts.preemptions = scheduler.preemptions
        self._waiting_tickets = len(scheduler.admission.queue) + len(self._inbox)

    def _fail_all(self) -> None:
        tickets = dict.fromkeys([*self._active.values(), *self._inbox])
        self._active, self._inbox = {}, []
        self.counts.running = self.counts.waiting = 0
        for ticket in tickets:
            ticket.jobs = {}
            _tell(ticket, UnavailableError(self.failure))


def _is_saving(scheduler: Scheduler) -> bool:
    return scheduler.target.disk is not None and scheduler.target.disk.is_busy


def _tell(ticket: Ticket, message: Message) -> None:
    try:
        ticket.listener(message)
    except Exception:
        _log.exception("a request's listener failed")
        ticket.cancel()


_services: weakref.WeakSet[Service] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Ends all work, so that the threads that `threads.py` then waits for end too."""
    for service in list(_services):
        service.close()


def _restart_all() -> None:
    for service in list(_services):
        service.restart_after_fork()


after_fork(_restart_all)
