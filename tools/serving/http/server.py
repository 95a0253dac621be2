"""Listens on a port or a Unix socket, and runs the app there on uvicorn."""

import errno
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

import uvicorn
from fastapi import FastAPI

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_CONNECTIONS
from specc.runtime.system import raise_descriptor_limit, unix_socket
from specc.tools.serving.http.connections import guarded_protocol
from specc.tools.serving.http.draining import Drain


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


@contextmanager
def listen_at(path: Path) -> Iterator[socket.socket]:
    """Opens a Unix socket that only this user can connect to, and removes it afterwards."""
    try:
        with unix_socket() as probe:
            if path.is_socket() and probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
                path.unlink()  # A server that was killed has left it.
        listener = unix_socket()
        listener.bind(os.fspath(path))
    except OSError as error:
        raise SpeccError(f"cannot listen on {path} ({error}); choose another --uds") from error
    own = path.stat()
    try:
        with listener:
            path.chmod(0o600)  # Nobody can connect until it listens.
            listener.listen()
            yield listener
    finally:
        with suppress(OSError):
            if os.path.samestat(own, path.stat()):  # The next server may have replaced it.
                path.unlink()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """uvicorn stops listening at a signal. This one waits until it has drained, so probes work."""

    def __init__(self, config: uvicorn.Config, drain: Drain) -> None:
        super().__init__(config)
        self._drain = drain

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._drain.has_begun and sig == signal.SIGINT:  # uvicorn would print many tracebacks.
            os.write(2, b"specc: interrupted\n")
            os._exit(128 + sig)
        self._drain.begin()

    async def on_tick(self, counter: int) -> bool:
        if self._drain.is_done:  # A slow client may still be reading its answer.
            self.config.timeout_graceful_shutdown = int(max(self._drain.seconds_left, 1))
            self.should_exit = True
        return await super().on_tick(counter)


def server_for(app: FastAPI) -> uvicorn.Server:
    # Half of the descriptors stay free, since a few backlogs are accepted before any is closed.
    descriptors = raise_descriptor_limit(8 * MAX_CONNECTIONS)
    config = uvicorn.Config(
        app,
        http=guarded_protocol(min(MAX_CONNECTIONS, descriptors // 2)),
        ws="none",
        backlog=descriptors // 10,
        log_level="warning",
    )
    return _Server(config, app.state.drain)


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests that it has taken."""
    server_for(app).run([listener])
