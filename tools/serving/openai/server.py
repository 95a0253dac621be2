"""Runs the OpenAI-compatible app on uvicorn."""

import os
import signal
import socket
from contextlib import suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_CONNECTIONS, SHUTDOWN_SECONDS
from specc.runtime.system import raise_descriptor_limit
from specc.tools.serving.openai.connections import guarded_protocol


def listen(host: str, port: int) -> socket.socket:
    """Opens the port. Call it early, so that a busy port is refused before the model loads."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        if not host:  # An empty host would mean every interface.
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


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:  # uvicorn would print many tracebacks.
            os.write(2, b"specc: interrupted\n")
            os._exit(128 + sig)
        super().handle_exit(sig, frame)


def server_for(app: FastAPI) -> uvicorn.Server:
    # Half of the descriptors stay free, since a few backlogs are accepted before any is closed.
    descriptors = raise_descriptor_limit(8 * MAX_CONNECTIONS)
    config = uvicorn.Config(
        app,
        http=guarded_protocol(min(MAX_CONNECTIONS, descriptors // 2)),
        ws="none",
        backlog=descriptors // 10,
        log_level="warning",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return _Server(config)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests that it has taken."""
    with suppress(KeyboardInterrupt):  # uvicorn raises the signal again once it has finished.
        server_for(app).run([listener])
