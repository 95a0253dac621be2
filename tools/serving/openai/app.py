"""The routes of `specc serve`."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specc.runtime import SpeccError
from specc.runtime.client import RuntimeClient
from specc.runtime.errors import QueueFullError, RequestFailedError, UnavailableError
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.values import Json
from specc.tools.serving.choices import join_updates, make_request
from specc.tools.serving.metrics import readings
from specc.tools.serving.openai.access_log import USAGE
from specc.tools.serving.openai.bodies import ApiError
from specc.tools.serving.openai.hosts import KnownHosts
from specc.tools.serving.openai.intake import Intake
from specc.tools.serving.openai.replies import ChatReply, CompletionReply, Reply
from specc.tools.serving.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Generating,
    TokenizeBody,
)
from specc.tools.serving.openai.responses import ResponsesBody, ResponsesReply
from specc.tools.serving.openai.updates import Updates
from specc.tools.serving.page import chat_page

_CLIENT_GONE = 499  # Only the access log shows this status, since the client has gone.
_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


def create_app(
    runtime: RuntimeClient,
    name: str,
    api_key: str | None,
    origins: Sequence[str] = (),
    aliases: Sequence[str] = (),
    hosts: Sequence[str] = (),
) -> FastAPI:
    """The app answers requests for loopback's names and for `hosts`, where `*` means any."""
    routes = _Routes(runtime, name, aliases, api_key)
    guarded = APIRouter(dependencies=[Depends(routes.authorise)])
    guarded.post("/v1/chat/completions")(routes.chat)
    guarded.post("/v1/completions")(routes.complete)
    guarded.post("/v1/responses")(routes.respond)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.post("/tokenize")(routes.tokenize)
    guarded.post("/detokenize")(routes.detokenize)

    app = FastAPI(openapi_url=None)
    app.include_router(guarded)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    if "*" not in hosts:
        app.add_middleware(KnownHosts, names=hosts, refusal=_refusal)
    app.get("/")(routes.page)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in (SpeccError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    return app


class _Routes:
    def __init__(
        self, runtime: RuntimeClient, name: str, aliases: Sequence[str], api_key: str | None
    ) -> None:
        self._runtime = runtime
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specc",
            "max_model_len": runtime.context_length,
        }
        self._name = name
        self._aliases = aliases
        self._api_key = api_key
        self._intake = Intake()
        self._registry = CollectorRegistry()
        self._registry.register(_Counts(runtime))
        self._first_token_seconds = Histogram(
            "specc_time_to_first_token_seconds",
            "From a request's arrival, with its time in the queue.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=self._registry,
        )

    async def authorise(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, message, "invalid_api_key")

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatReply)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def respond(self, request: Request) -> Response:
        return await self._generate(request, ResponsesBody, ResponsesReply)

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, TokenizeBody)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, DetokenizeBody)

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card]}

    async def model(self, name: str) -> Json:
        self._require_model(name)
        return self._card

    async def page(self) -> Response:
        content, headers = chat_page()
        return HTMLResponse(content, headers=headers)

    async def health(self) -> Response:
        if failure := self._runtime.failure():
            return JSONResponse({"status": "failed", "error": failure}, 503)
        return JSONResponse({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def _require_model(self, name: str | None) -> None:
        if name not in (None, self._name, *self._aliases):
            message = f"there is no model {name!r:.80}; this server has {self._name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    async def _convert(
        self, request: Request, form: type[TokenizeBody | DetokenizeBody]
    ) -> Response:
        def answer(content: bytes) -> Response:
            body = form.parse(content)
            self._require_model(body.model)
            return JSONResponse(body.answer(self._runtime))

        return await self._intake.take(request, answer)

    async def _generate(
        self, request: Request, form: type[Generating], style: type[Reply]
    ) -> Response:
        arrival, loop, runtime = time.perf_counter(), asyncio.get_running_loop(), self._runtime

        def submit(content: bytes) -> tuple[Generating, Updates, Reply]:
            runtime.require_room()
            body = form.parse(content)
            self._require_model(body.model)
            options = body.options(runtime)
            asked = make_request(runtime, body.prompts(), body.n, options, body.echoes)
            updates = Updates(runtime, asked, loop)
            return body, updates, style(self._name, runtime.vocabulary, body, asked)

        body, updates, reply = await self._intake.take(request, submit)
        request.scope[USAGE] = reply.usage
        timed = self._timed(updates, arrival)
        if body.stream:
            return _EventStream(updates, _events(reply, timed))

        answers: list[list[StreamUpdate]] = [[] for _ in range(updates.answers)]
        async with updates.while_connected(request.receive):
            async for update in timed:
                answers[update.index].append(update)
        # Encoding holds the GIL, and for a large reply `json` would hold it five times as long.
        content = await asyncio.to_thread(lambda: to_json(reply.whole(join_updates(answers))))
        return Response(content, media_type="application/json")

    async def _timed(self, updates: Updates, arrival: float) -> AsyncIterator[StreamUpdate]:
        first = True
        async for update in updates:
            if first:
                self._first_token_seconds.observe(time.perf_counter() - arrival)
            first = False
            yield update


class _Counts(Collector):
    def __init__(self, runtime: RuntimeClient) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        for name, (kind, description, value) in readings(self._runtime.counts()).items():
            family = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
            yield family(name, description, value)


class _EventStream(StreamingResponse):
    def __init__(self, updates: Updates, events: AsyncIterator[str]) -> None:
        super().__init__(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
        self._updates = updates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._updates.while_connected(receive):
            with suppress(OSError, ClientDisconnect):
                await self.stream_response(send)


async def _events(reply: Reply, updates: AsyncIterator[StreamUpdate]) -> AsyncIterator[str]:
    yield "".join(reply.opening())
    try:
        async for update in updates:
            yield "".join(reply.events(update))
    except SpeccError as error:
        yield "".join(reply.failure(_error_fields(_as_api_error(error))))
    else:
        yield "".join(reply.closing())


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case QueueFullError():
            return ApiError(429, str(error), "queue_full")
        case UnavailableError():
            return ApiError(503, str(error), "engine_unavailable")
        case RequestFailedError():
            return ApiError(500, str(error), "request_failed")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case ClientDisconnect():
            return ApiError(_CLIENT_GONE, "the client has gone")
    return ApiError(400, str(error))


def _error_fields(error: ApiError) -> Json:
    kinds = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
    kind = kinds.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": error.param, "code": error.code}


async def _refuse(request: Request, error: Exception) -> Response:
    return _refusal(error)


def _refusal(error: Exception) -> Response:
    refusal = _as_api_error(error)
    headers: Mapping[str, str] | None = {
        401: {"www-authenticate": "Bearer"},
        429: {"retry-after": "1"},
    }.get(refusal.status, getattr(error, "headers", None))
    return JSONResponse({"error": _error_fields(refusal)}, refusal.status, headers)
