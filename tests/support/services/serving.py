"""Control over a running service, so that no test depends on how fast it is."""

import threading
import time
from pathlib import Path

import pytest

from specc.runtime.engines.base import Engine
from specc.tools.bench.processes import triton_server

PATIENCE = 60  # seconds, before a test counts as hung
TRITON_PYTHON = Path(__file__).parents[3] / "build" / "triton" / "bin" / "python"


def in_triton(repository):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs the tritonserver of `make triton`")
    return triton_server(TRITON_PYTHON, repository)


class Gate(Engine):
    """Stands in front of an engine. While shut, it lets through only the calls that are allowed."""

    def __init__(self, runner):
        self.batches, self.fault = [], None
        self._engine, runner.engine = runner.engine, self
        self._allowed = float("inf")
        self._held = False
        self._changed = threading.Condition()

    def shut(self):
        self._allowed = 0

    def allow(self, calls=float("inf")):
        with self._changed:
            self._allowed, self._held = calls, False
            self._changed.notify_all()

    def wait_until_held(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self._held, PATIENCE)

    def run(self, batch):
        with self._changed:
            self._held = not self._allowed
            self._changed.notify_all()
            assert self._changed.wait_for(lambda: self._allowed, PATIENCE)
            self._allowed -= 1
        if self.fault:
            raise self.fault
        self.batches.append(batch)
        return self._engine.run(batch)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_every_page_is_free_or_cached(scheduler):
    for runner in (scheduler.target, *scheduler.drafters):
        states = runner.pool.state_pools
        recurrent = (states.own, states.snapshots, states.tail) if states else ()
        for pool in filter(None, (runner.pool, runner.pool.window_pool, *recurrent)):
            assert (pool.in_use, pool.free + pool.cached) == (0, pool.pages)
