"""Starts either server as a process of its own on loopback, for benchmarks and tests."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

_START_SECONDS, _STOP_SECONDS = 120, 60
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Running(NamedTuple):
    process: subprocess.Popen[bytes]
    url: str
    grpc_address: str = ""
    metrics_url: str = ""


def fetch(url: str, body: Any = None) -> HTTPResponse:
    """A GET, or a POST of JSON."""
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, {"content-type": "application/json"})
    response: HTTPResponse = _direct.open(request, timeout=_START_SECONDS)
    return response


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def started(command: Sequence[object], ready_url: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, command)), stdout=sys.__stderr__) as process:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(ready_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {command}")
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            process.kill()


@contextmanager
def openai_server(bundle: Path, *flags: object) -> Iterator[Running]:
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    command = [Path(sys.executable).with_name("specc"), "serve", bundle, "--port", port, *flags]
    with started(command, f"{url}/health") as process:
        yield Running(process, url)


@contextmanager
def triton_server(python: Path, repository: Path) -> Iterator[Running]:
    """`python` is that of `make triton`'s environment."""
    http, grpc, metrics = free_ports(3)
    url = f"http://127.0.0.1:{http}"
    ports = [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    command = [python, "-m", "specc.tools.serving.triton_server", repository, "--log-info=false"]
    with started([*command, *ports], f"{url}/v2/health/ready") as process:
        yield Running(process, url, f"127.0.0.1:{grpc}", f"http://127.0.0.1:{metrics}/metrics")


def _answers(url: str) -> bool:
    try:
        fetch(url).close()
    except OSError:
        return False
    return True
