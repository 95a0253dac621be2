"""Ends this process when the run ends, or when another rank is lost.

A rank can wait in a collective for ever, for work or for a host that has vanished, and nothing can
interrupt it. So the ranks keep a heartbeat on a thread of their own.
"""

import os
import sys
import threading
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed import ReduceOp

from specc.runtime.engines.distributed.completion import complete
from specc.runtime.limits import HEARTBEAT_TIMEOUT_SECONDS

_HEARTBEAT_SECONDS = 0.5


class Watchdog:
    def __init__(self) -> None:
        self._rank = distributed.get_rank()
        timeout = timedelta(seconds=HEARTBEAT_TIMEOUT_SECONDS)
        self._group = distributed.new_group(backend="gloo", timeout=timeout)
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="specc-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Leaves the run. If rank 0 leaves, the run is over, and if another does, it has failed."""
        self._leaving.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def await_verdict(self) -> None:
        """After a collective has failed, gives the heartbeat time to report a lost rank."""
        self._thread.join(HEARTBEAT_TIMEOUT_SECONDS + 4 * _HEARTBEAT_SECONDS)

    def _watch(self) -> None:
        leaver = torch.tensor(-1)
        while leaver < 0:
            if leaving := self._leaving.wait(_HEARTBEAT_SECONDS):
                leaver.fill_(self._rank)
            try:
                complete(distributed.all_reduce(leaver, ReduceOp.MAX, self._group, async_op=True))
            except RuntimeError:
                if not leaving:
                    self._fail("another rank has died, or cannot be reached")
                return
        if leaving:
            return
        if leaver > 0:
            self._fail(f"rank {int(leaver)} has failed")
        os._exit(0)

    def _fail(self, cause: str) -> None:
        message = f"specc: rank {self._rank} stops, since {cause}; see the other ranks' output"
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
