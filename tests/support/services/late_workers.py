"""A rank whose Gloo workers get the processor only once the interpreter is about to end.

A busy machine does this now and then. Run it with a bundle's path.
"""

import atexit
import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path


def keep_the_gil_to_the_end():
    sys.setswitchinterval(60)
    ctypes.PyDLL(None).usleep(100_000)


def put_workers_last():
    workers = []
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # a thread that has just ended
            if "gloo_runloop" in (thread / "comm").read_text():
                workers.append(int(thread.name))
    assert workers
    for worker in workers:
        os.sched_setscheduler(worker, os.SCHED_IDLE, os.sched_param(0))


if __name__ == "__main__":
    atexit.register(keep_the_gil_to_the_end)  # before specc's handlers, to run after them
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[int(os.environ["RANK"]) % len(cores)]])

    from specc.runtime import load

    model = load(sys.argv[1], threads=1)
    put_workers_last()
    model.generate("Hello", raw=True, max_tokens=2)
