"""Starts a server as a process of its own on loopback, for benchmarks and tests."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.store.recipe import is_source

SPECC = Path(sys.executable).with_name("specc")
LOOPBACK = "127.0.0.1"
_JSON_HEADERS = {"content-type": "application/json"}
_START_SECONDS, _STOP_SECONDS = 120, 60
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    ports: list[int]  # The first is for HTTP.

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.ports[0]}"

    def post(self, route: str, body: object) -> Any:
        """Posts JSON, and waits for the JSON reply however long it takes."""
        return json.load(fetch(self.url + route, body, timeout=None))

    def send(self, route: str, content: bytes) -> HTTPConnection:
        """Posts JSON without waiting. Closing the connection abandons the request."""
        connection = HTTPConnection(LOOPBACK, self.ports[0])
        connection.request("POST", route, content, _JSON_HEADERS)
        return connection


def fetch(url: str, body: Any = None, timeout: float | None = _START_SECONDS) -> HTTPResponse:
    """Sends a GET, or a POST if there is a JSON body."""
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, _JSON_HEADERS)
    response: HTTPResponse = _direct.open(request, timeout=timeout)
    return response


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def start_server(
    command: Callable[..., Sequence[object]],
    ready: str = "/health",
    ports: int | list[int] = 1,
    **popen: Any,
) -> Iterator[Server]:
    """Runs `command(*ports)`, and waits until the route `ready` answers.

    `ports` lists them, or is the number of free ones to pick.
    """
    chosen = ports if isinstance(ports, list) else free_ports(ports)
    words = list(map(str, command(*chosen)))
    with subprocess.Popen(words, **{"stdout": sys.__stderr__, **popen}) as process:
        server, deadline = Server(process, chosen), time.monotonic() + _START_SECONDS
        try:
            while not _answers(server.url + ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SpeccError(f"{words[0]} did not start")
                time.sleep(0.05)
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


def openai_server(bundle: Path, *flags: object) -> AbstractContextManager[Server]:
    if not is_source(bundle):
        Manifest.read(bundle)  # A wrong folder is refused here, and not by a server that dies.
    return start_server(lambda port: [SPECC, "serve", bundle, "--port", port, *flags])


def triton_server(python: Path, repository: Path) -> AbstractContextManager[Server]:
    """Starts Triton with `make triton`'s Python. Its ports are for HTTP, gRPC and metrics."""
    program = [python, "-m", "specc.tools.serving.triton_server", repository, "--log-info=false"]
    flags = "--http-port={} --grpc-port={} --metrics-port={}"
    return start_server(lambda *p: [*program, *flags.format(*p).split()], "/v2/health/ready", 3)


def _answers(url: str) -> bool:
    with suppress(OSError), fetch(url):
        return True
    return False
