"""Puts together the routes of `specc serve`, their guards, and their errors."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from specc.runtime import SpeccError
from specc.runtime.client import RuntimeClient
from specc.tools.serving.anthropic import replies as anthropic
from specc.tools.serving.dialect.errors import ApiError, as_api_error
from specc.tools.serving.http.draining import Drain
from specc.tools.serving.http.hosts import KnownHosts
from specc.tools.serving.http.log import Log
from specc.tools.serving.http.monitoring import Monitoring
from specc.tools.serving.http.routes import MESSAGES, ModelRoutes
from specc.tools.serving.http.watching import ID_HEADERS, Watching
from specc.tools.serving.openai import replies as openai
from specc.tools.serving.page import chat_page


def create_app(
    runtime: RuntimeClient,
    names: Sequence[str],
    api_key: str | None,
    origins: Sequence[str] = (),
    hosts: Sequence[str] = (),
    access_log: bool = False,
    shutdown_delay: float = 0,
) -> FastAPI:
    """The model goes by the first of its `names`, and answers to all of them.

    The app answers requests for loopback's names and for `hosts`, where `*` means any.
    """
    app, log = FastAPI(openapi_url=None), Log()
    app.state.drain = drain = Drain(shutdown_delay)
    monitoring = Monitoring(runtime, names[0], drain)
    routers = [ModelRoutes(runtime, names, api_key, log, monitoring, drain).routes()]
    routers.append(monitoring.routes())
    for router in routers:
        app.include_router(router)
    app.get("/")(_page(runtime.sees))
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=ID_HEADERS,
        )
    if "*" not in hosts:
        app.add_middleware(KnownHosts, names=hosts, refusal=_refusal)
    reports = [monitoring.count, *([log.request] if access_log else [])]
    app.add_middleware(Watching, drain=drain, reports=reports)
    for kind in (SpeccError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_exception_handler(404, partial(_no_such_route, routers))
    return app


def _page(sees: bool) -> Callable[[], Awaitable[Response]]:
    async def route() -> Response:
        content, headers = chat_page(sees)
        return HTMLResponse(content, headers=headers)

    return route


async def _no_such_route(routers: Sequence[APIRouter], request: Request, _: Exception) -> Response:
    routes = [route for router in routers for route in router.routes if isinstance(route, APIRoute)]
    known = ", ".join(route.path.replace("{name:path}", "NAME") for route in routes)
    message = (
        f"specc only generates text, and has no route {request.scope['path']!r:.80}; it has {known}"
    )
    return _refusal(request.scope, ApiError(404, message, "unknown_url"))


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(request.scope, error)


def _refusal(scope: Scope, error: Exception) -> Response:
    refusal = as_api_error(error)
    headers: Mapping[str, str] | None = {
        401: {"www-authenticate": "Bearer"},
        429: {"retry-after": "1"},
        503: {"connection": "close"},  # A balancer of connections then tries another server.
    }.get(refusal.status, getattr(error, "headers", None))
    dialect = anthropic if scope["path"].startswith(MESSAGES) else openai
    return JSONResponse(dialect.error_body(refusal), refusal.status, headers)
