"""Runs the OpenAI-compatible app on uvicorn."""

import socket
from contextlib import suppress

import uvicorn
from fastapi import FastAPI

from specc.runtime import SpeccError
from specc.runtime.limits import SHUTDOWN_SECONDS


def listen(host: str, port: int) -> socket.socket:
    """Apart from `run`, so that a busy port is refused before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not host:  # which would mean every interface
            raise OSError("the host is empty")
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise SpeccError(
            f"cannot listen on {host!r:.80} port {port} ({error}); choose another --host or --port"
        ) from error
    # Connections inherit it. Without it a small chunk can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_SECONDS)
    return uvicorn.Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the requests that it has taken are answered."""
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished
        server_for(app).run([listener])
