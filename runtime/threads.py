"""Starts the threads that run native code, and waits for them when the program ends.

Python stops a daemon thread wherever it next needs the GIL. Inside a C++ destructor, as when the
thread drops the last reference to an engine, that aborts the process.
"""

import atexit
import weakref
from collections.abc import Callable
from threading import Thread

_threads: weakref.WeakSet[Thread] = weakref.WeakSet()


def start_thread(work: Callable[[], object], name: str) -> Thread:
    """Starts a thread. Its owner must end its work at exit, in a handler registered after ours."""
    thread = Thread(target=work, name=name, daemon=True)
    thread.start()
    _threads.add(thread)
    return thread


@atexit.register
def _join_all() -> None:
    for thread in list(_threads):
        thread.join()
