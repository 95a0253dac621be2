"""Refuses a request for a foreign host name.

A web page can make its own name resolve to 127.0.0.1 (DNS rebinding). The browser then lets it
read a server on loopback, but still sends that name as the Host.
"""

import re
from collections.abc import Callable, Sequence
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from specc.runtime import SpeccError
from specc.tools.serving.dialect.errors import ApiError

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[\w.-]+?)\.?)(?::[0-9]*)?", re.ASCII)


def allowed_hosts(given: Sequence[str], host: str = "", address: str = "") -> list[str]:
    """Returns the names to answer to. Off loopback the default is any, since they are unknown."""
    if "*" in given or not (given or _is_loopback(address)):
        return ["*"]
    if wrong := [name for name in given if not _name_in(name)]:
        raise SpeccError(
            f"--allow-host takes a name such as llm.example.com, or *, not {wrong[0]!r:.80}"
        )
    return [*map(_name_in, given), *filter(None, [host.lower()])]


class KnownHosts:
    def __init__(
        self, app: ASGIApp, names: Sequence[str], refusal: Callable[[Scope, Exception], Response]
    ) -> None:
        self._app = app
        self._names = {"localhost", *names}
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only HTTP/1.0 allows a request with no Host, and no browser sends one.
        host = Headers(scope=scope).get("host") if scope["type"] == "http" else None
        if host is None or (name := _name_in(host)) in self._names or _is_loopback(name):
            await self._app(scope, receive, send)
            return
        message = f"this server does not answer to the host {host!r:.80}; name it with --allow-host"
        await self._refusal(scope, ApiError(403, message, "unknown_host"))(scope, receive, send)


def _name_in(host: str) -> str:
    """Returns the host's name without its port, or an empty string if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return (found["address"] or found["name"]) if found else ""


def _is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return False
