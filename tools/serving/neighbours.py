"""Measures what a client that asks for too much costs the others."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from statistics import median
from typing import Any

from specc.runtime.system import peak_memory, reset_peak_memory, resident_memory
from specc.tools.bench.processes import LOOPBACK, Server, fetch
from specc.tools.bench.report import format_table

_ROUNDS = 3
_PATIENCE = 60  # seconds
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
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
        for round_ in range(_ROUNDS):
            alone = _neighbour_seconds(server)
            with _running(server, body | {"cache_salt": f"{name} {round_}"}):
                ratios.append(_neighbour_seconds(server) / alone)
        rows.append([name, f"{median(ratios):.1f}x"])
    return format_table(rows, labels=1)


def _neighbour_seconds(server: Server) -> float:
    """Without trees, since the drafters would learn its answer."""
    start = time.perf_counter()
    fetch(server.url + _COMPLETIONS, _NEIGHBOUR | {"tree": "off"}).read()
    return time.perf_counter() - start


def _send(server: Server, route: str, content: bytes) -> HTTPConnection:
    connection = HTTPConnection(LOOPBACK, server.ports[0])
    connection.request("POST", route, content, {"content-type": "application/json"})
    return connection


def _refusal_seconds(server: Server, route: str, content: bytes) -> float:
    start = time.perf_counter()
    if (status := _send(server, route, content).getresponse().status) != 400:
        raise RuntimeError(f"the server answered {status}")
    return time.perf_counter() - start


@contextmanager
def _running(server: Server, body: dict[str, Any]) -> Iterator[None]:
    def wait_until(is_running: bool) -> None:
        deadline = time.monotonic() + _PATIENCE
        while (b"\nspecc_requests_running 0" not in fetch(metrics).read()) != is_running:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the server did not run, or did not end, {body!r:.80}")
            time.sleep(0.05)

    metrics = f"{server.url}/metrics"
    connection = _send(server, _COMPLETIONS, json.dumps(body | {"max_tokens": 9999}).encode())
    wait_until(True)
    yield
    connection.close()
    wait_until(False)
