"""Cuts one long call of an engine into slices of time, between which other requests go on."""

import atexit
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from threading import Semaphore
from time import perf_counter
from typing import Any, Generic, TypeVar

from specc.runtime.system import after_fork
from specc.runtime.threads import start_thread

Outcome = TypeVar("Outcome")
Pause = Callable[[], None]


class Sliced(Generic[Outcome]):
    """Work with a thread of its own, which runs only while its owner waits in `run_until`.

    So the two never compete for the cores. The work calls `pause` wherever it can stop.
    """

    def __init__(self, work: Callable[[Pause], Outcome]) -> None:
        self.outcome = Future[Outcome]()
        self._deadline, self._is_abandoned = 0.0, False
        self._go, self._stopped = Semaphore(0), Semaphore(0)
        _unfinished.add(self)
        start_thread(lambda: self._run(work), "specc encoder")

    def run_until(self, deadline: float) -> None:
        if not self.outcome.done():
            self._deadline = deadline
            self._go.release()
            self._stopped.acquire()

    def abandon(self) -> None:
        self._is_abandoned = True
        self.run_until(0)

    def _run(self, work: Callable[[Pause], Outcome]) -> None:
        try:
            self._wait()
            self.outcome.set_result(work(self._pause))
        except BaseException as error:  # Whatever it is, the owner may not be left waiting.
            self.outcome.set_exception(error)
        self._stopped.release()

    def _pause(self) -> None:
        if perf_counter() > self._deadline:
            self._stopped.release()
            self._wait()

    def _wait(self) -> None:
        self._go.acquire()
        if self._is_abandoned:
            raise CancelledError


_unfinished: weakref.WeakSet[Sliced[Any]] = weakref.WeakSet()
after_fork(_unfinished.clear)  # A child has none of their threads.


@atexit.register
def _abandon_all() -> None:
    for work in list(_unfinished):
        work.abandon()
