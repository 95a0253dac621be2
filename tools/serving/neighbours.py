"""Measures what a client that asks for too much costs the others."""

import json
import select
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from statistics import median
from typing import Any

from specc.runtime.system import peak_memory, reset_peak_memory, resident_memory
from specc.tools.bench.processes import Server, fetch
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import seconds_of

_ROUNDS = 3
_PATIENCE = 60  # It is in seconds.
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_RUNNING = "specc_requests_running"
_NEIGHBOUR = {"prompt": "The history of Rome begins", "max_tokens": 32, "temperature": 0}
_REFUSED: dict[str, list[tuple[str, Any]]] = {
    "six prompts of 1 MB": [(_COMPLETIONS, {"prompt": "a1 ." * 250_000})] * 6,
    "two million messages": [(_CHAT, {"messages": [0] * 2_000_000})],
    "a tree of 8 MB": [(_COMPLETIONS, {"prompt": "a", "tree": "1," * 4_000_000})],
}
_GREEDY: dict[str, dict[str, Any]] = {
    "64 choices": {"prompt": "Once upon a time", "n": 64},
    "a tree 512 deep": {"prompt": "1, 2, 3,", "tree": ",".join("1" * 512), "temperature": 0},
    "a long prompt": {"prompt": " a" * 1500},
}
_SLOW_REGEX = "x((a{1000}){1000}){1000}"
_fresh = count()


def refusals_table(server: Server) -> str:
    rows = [["at once", "refused in", "memory added", "a neighbour's delay"]]
    for name, requests in _REFUSED.items():
        bodies = [(route, json.dumps(body).encode()) for route, body in requests]
        seconds: list[float] = []
        added, delays = [], []
        for _ in range(_ROUNDS):
            alone = _neighbour_seconds(server)
            reset_peak_memory(server.process.pid)
            before = resident_memory(server.process.pid)
            with ThreadPoolExecutor(len(bodies)) as clients:
                refusals = clients.map(lambda body: _refusal_seconds(server, *body), bodies)
                delays.append(_neighbour_seconds(server) - alone)
                seconds += refusals
            added.append(peak_memory(server.process.pid) - before)
        figures = f"{max(seconds):.2f} s", f"{max(added) / 1e6:.0f} MB", f"{max(delays):.2f} s"
        rows.append([name, *figures])
    return format_table(rows, labels=1)


def sharing_table(server: Server) -> str:
    rows = [["beside", "a neighbour's time, against alone"]]
    for name, body in _GREEDY.items():
        ratios = []
        for _ in range(_ROUNDS):
            alone = _neighbour_seconds(server)
            with _running(server, body):
                ratios.append(_neighbour_seconds(server) / alone)
        rows.append([name, f"{median(ratios):.1f}x"])
    return format_table(rows, labels=1)


def grammars_table(server: Server) -> str:
    """Times a request beside crowds of grammars. Those ask for one token, to add no decoding."""

    def schema() -> dict[str, Any]:
        return {"json_schema": {"properties": {f"field {next(_fresh)}": {"type": "boolean"}}}}

    def delay(own: dict[str, Any], crowd: list[dict[str, Any]], leaves: bool) -> float:
        alone = min(_neighbour_seconds(server, **own) for _ in range(2))
        with ExitStack() as connections:
            bodies = (json.dumps({"prompt": "a", "max_tokens": 1} | each) for each in crowd)
            for body in bodies:
                connections.enter_context(closing(server.send(_COMPLETIONS, body.encode())))
            if leaves:
                time.sleep(0.5)  # By then they are being compiled.
                connections.close()
            seconds = _neighbour_seconds(server, **own)
        _wait_until(lambda: _are_zero(server, "specc_queue_length", _RUNNING), "become idle")
        return seconds - alone

    rows = [["beside", "a known schema's delay", "that of one with no key"]]
    keyless = schema() | {"max_tokens": 1}
    crowds: dict[str, Callable[[dict[str, Any]], float]] = {
        "50 new schemas": lambda own: delay(own, [schema() for _ in range(50)], leaves=False),
        "ten slow ones, abandoned": lambda own: delay(own, [{"regex": _SLOW_REGEX}] * 10, True),
    }
    for name, beside in crowds.items():
        neighbours = keyless | {"cache_salt": "known"}, keyless
        delays = [max(beside(own) for _ in range(_ROUNDS)) for own in neighbours]
        rows.append([name, *(f"{seconds:.2f} s" for seconds in delays)])
    return format_table(rows, labels=1)


def _neighbour_seconds(server: Server, **fields: Any) -> float:
    """Times one small request. It uses no trees, since their size varies from run to run."""
    body = _NEIGHBOUR | {"tree": "off"} | fields
    return seconds_of(lambda: fetch(server.url + _COMPLETIONS, body).read())


def _refusal_seconds(server: Server, route: str, content: bytes) -> float:
    start = time.perf_counter()
    if (status := server.send(route, content).getresponse().status) != 400:
        raise RuntimeError(f"the server answered {status}")
    return time.perf_counter() - start


@contextmanager
def _running(server: Server, body: dict[str, Any]) -> Iterator[None]:
    connection = server.send(_COMPLETIONS, json.dumps(body | {"max_tokens": 9999}).encode())

    def has_started() -> bool:  # A small model may write its whole answer between two readings.
        if not any(select.select([connection.sock], [], [], 0)):
            return not _are_zero(server, _RUNNING)
        if (status := connection.getresponse().status) != 200:
            raise RuntimeError(f"the server answered {status}")
        return True

    _wait_until(has_started, "start a request")
    yield
    connection.close()
    _wait_until(lambda: _are_zero(server, _RUNNING), "end an abandoned request")


def _are_zero(server: Server, *gauges: str) -> bool:
    readings = fetch(f"{server.url}/metrics").read().decode()
    return all(f"\n{gauge} 0" in readings for gauge in gauges)


def _wait_until(condition: Callable[[], bool], action: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError(f"the server did not {action} within {_PATIENCE} s")
        time.sleep(0.05)
