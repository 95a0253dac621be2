"""Logs a line on stderr for each request, without its text."""

import os
import queue
import threading
import time
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

USAGE = "specc.usage"  # The ASGI scope's key for a function that gives the token counts.
_BACKLOG = 4096  # This many lines can wait to be written.
_STDERR = 2


class AccessLog:
    """Logs on its own thread, and drops lines when behind, so a full pipe stops no request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._write_all, name="specc-log", daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if scope["type"] == "http":
                with suppress(queue.Full):
                    self._lines.put_nowait(_line(scope, status, time.perf_counter() - start))

    def _write_all(self) -> None:
        with suppress(OSError):  # stderr has been closed.
            while True:
                os.write(_STDERR, self._lines.get().encode())


def _line(scope: Scope, status: int, seconds: float) -> str:
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    client = scope["client"][0] if scope.get("client") else "-"
    words = [now, quote(client, ":"), scope["method"][:16], quote(scope["path"][:100]), str(status)]
    words.append(f"{seconds:.3f}s")
    if USAGE in scope:
        usage = scope[USAGE]()
        words += [f"{name}={usage[name]}" for name in ("prompt_tokens", "completion_tokens")]
        words.append(f"cached_tokens={usage['prompt_tokens_details']['cached_tokens']}")
    return " ".join(words) + "\n"
