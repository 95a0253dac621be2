"""Gives each request an id, counts those under way, and reports each one when it ends."""

import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specc.runtime.limits import MAX_REQUEST_ID_LENGTH
from specc.runtime.values import Json
from specc.tools.serving.http.draining import Drain

USAGE = "specc.usage"  # The ASGI scope's key for a function that gives the token counts.
ID_HEADERS = ("x-request-id", "request-id")  # The second is Anthropic's.
_ID = re.compile(f"[!-~]{{1,{MAX_REQUEST_ID_LENGTH}}}")


class Served(NamedTuple):
    scope: Scope
    id: str
    status: int
    seconds: float
    usage: Json | None  # OpenAI's counts of tokens, if the request generated any.


class Watching:
    def __init__(
        self, app: ASGIApp, drain: Drain, reports: Sequence[Callable[[Served], None]]
    ) -> None:
        self._app, self._drain, self._reports = app, drain, reports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 500
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        own_id = given if _ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"

        async def noting(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(ID_HEADERS, own_id))
            await send(message)

        self._drain.under_way += 1
        try:
            await self._app(scope, receive, noting)
        finally:
            self._drain.under_way -= 1
            usage = scope[USAGE]() if USAGE in scope else None
            for report in self._reports:
                report(Served(scope, own_id, status, time.perf_counter() - start, usage))
