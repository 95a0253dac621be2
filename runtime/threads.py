"""Starts the threads that run native code, and waits for them when the program ends.

Python stops a daemon thread wherever it next needs the GIL. Inside a C++ destructor, as when the
thread drops the last reference to an engine, that aborts the process.
"""

import atexit
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Outcome = TypeVar("Outcome")
_threads: weakref.WeakSet[Thread] = weakref.WeakSet()


def start_thread(work: Callable[[], object], name: str) -> Thread:
    """Starts a thread. Its owner must end its work at exit, in a handler registered after ours."""
    thread = Thread(target=work, name=name, daemon=True)
    thread.start()
    _threads.add(thread)
    return thread


def in_thread(work: Callable[[], Outcome], name: str) -> Future[Outcome]:
    """Starts work that ends by itself."""
    outcome = Future[Outcome]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    start_thread(run, name)
    return outcome


@atexit.register
def _join_all() -> None:
    for thread in list(_threads):
        thread.join()
