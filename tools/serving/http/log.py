"""The server's log on stderr. It never holds a prompt or an answer."""

import os
import queue
import threading
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from urllib.parse import quote

from specc.runtime.limits import MAX_LOGGED_NAMES
from specc.tools.serving.http.watching import Served
from specc.tools.serving.page.requests import MARKDOWN_ROUTE

_BACKLOG = 4096  # This many lines can wait to be written.
_STDERR = 2


class Log:
    """Writes on its own thread, and drops lines when behind, so a full pipe stops no request."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str] = queue.Queue(_BACKLOG)
        self._ignored: set[str] = set()
        threading.Thread(target=self._write_all, name="specc-log", daemon=True).start()

    def request(self, served: Served) -> None:
        scope = served.scope
        # The page asks for this many times a second.
        if scope["path"] == MARKDOWN_ROUTE and served.status == 200:
            return
        client = scope["client"][0] if scope.get("client") else "-"
        words = [quote(client, ":"), scope["method"][:16], quote(scope["path"][:100])]
        words += str(served.status), f"{served.seconds:.3f}s", f"request_id={served.id}"
        if usage := served.usage:
            words += [f"{name}={usage[name]}" for name in ("prompt_tokens", "completion_tokens")]
            words.append(f"cached_tokens={usage['prompt_tokens_details']['cached_tokens']}")
        self._add(" ".join(words))

    def ignoring(self, things: Iterable[str]) -> None:
        """Names each thing the first time that a request has it."""
        for thing in things:
            if thing not in self._ignored and len(self._ignored) < MAX_LOGGED_NAMES:
                self._ignored.add(thing)
                self._add(f"Ignoring {thing}, in this request and in later ones")

    def _add(self, line: str) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        with suppress(queue.Full):
            self._lines.put_nowait(f"{now} {line}\n")

    def _write_all(self) -> None:
        with suppress(OSError):  # stderr has been closed.
            while True:
                os.write(_STDERR, self._lines.get().encode())
