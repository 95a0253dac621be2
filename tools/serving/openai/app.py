"""The routes of `specc serve`."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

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
from specc.runtime.errors import QueueFullError, RequestFailedError, UnavailableError
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.streams import AsyncFeed
from specc.runtime.values import Json
from specc.tools.serving.choices import join_updates, prepare_choices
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
from specc.tools.serving.page import chat_page

_CLIENT_GONE = 499  # for the log; nobody receives it
_FIRST_TOKEN_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)

_Prepared = tuple[Generating, list[Job], Reply]
Updates = AsyncIterator[tuple[int, Update]]


def create_app(
    service: Service,
    name: str,
    api_key: str | None,
    origins: Sequence[str] = (),
    aliases: Sequence[str] = (),
    hosts: Sequence[str] = (),
) -> FastAPI:
    """It answers to the names of loopback, and to `hosts`, among which `*` stands for any."""
    routes = _Routes(service, name, aliases, api_key)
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
        self, service: Service, name: str, aliases: Sequence[str], api_key: str | None
    ) -> None:
        self._service = service
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specc",
            "max_model_len": service.context_length,
        }
        self._name = name
        self._aliases = aliases
        self._api_key = api_key
        self._intake = Intake()
        self._registry = CollectorRegistry()
        self._registry.register(_Counts(service))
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
        if failure := self._service.failure:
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
            return JSONResponse(body.answer(self._service))

        return await self._intake.take(request, answer)

    async def _generate(
        self, request: Request, form: type[Generating], style: type[Reply]
    ) -> Response:
        arrival = time.perf_counter()
        service = self._service

        def prepare(content: bytes) -> _Prepared:
            service.require_room()
            body = form.parse(content)
            self._require_model(body.model)
            options = body.options(service)
            jobs = prepare_choices(service, body.prompts(), body.n, options, body.echoes)
            return body, jobs, style(self._name, service.vocabulary, body, options, jobs)

        body, jobs, reply = await self._intake.take(request, prepare)
        if any(job.grammar for job in jobs):  # A bad one must be refused before a stream begins.
            await _compile(service, jobs, request.receive)
        request.scope[USAGE] = reply.usage
        feed = AsyncFeed(self._service, jobs)
        updates = self._timed(feed, arrival)
        if body.stream:
            return _EventStream(feed, _events(reply, updates))

        choices: list[list[Update]] = [[] for _ in jobs]
        async with _ends_with_the_client(feed.close, request.receive):
            async for index, update in updates:
                choices[index].append(update)
        if not all(updates and updates[-1].result for updates in choices):
            raise ClientDisconnect
        # Encoding holds the GIL, and for a large reply `json` would hold it five times as long.
        content = await asyncio.to_thread(
            lambda: to_json(reply.whole([*map(join_updates, choices)]))
        )
        return Response(content, media_type="application/json")

    async def _timed(self, updates: Updates, arrival: float) -> Updates:
        first = True
        async for update in updates:
            if first:
                self._first_token_seconds.observe(time.perf_counter() - arrival)
            first = False
            yield update
            await asyncio.sleep(0)  # a backlog of updates would otherwise hold the loop


class _Counts(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        for name, (kind, description, value) in readings(self._service.counts).items():
            family = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
            yield family(name, description, value)


async def _compile(service: Service, jobs: Sequence[Job], receive: Receive) -> None:
    compiling = service.compile(jobs)
    async with _ends_with_the_client(compiling.cancel, receive):
        await asyncio.wait([done := asyncio.wrap_future(compiling)])
    if done.cancelled():
        raise ClientDisconnect
    done.result()


@asynccontextmanager
async def _ends_with_the_client(end: Callable[[], object], receive: Receive) -> AsyncIterator[None]:
    """Notices that it has gone even while nothing is being sent, as in the queue."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        end()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        end()


class _EventStream(StreamingResponse):
    def __init__(self, feed: AsyncFeed, events: AsyncIterator[str]) -> None:
        super().__init__(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
        self._feed = feed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _ends_with_the_client(self._feed.close, receive):
            with suppress(OSError):  # it has gone
                await self.stream_response(send)


async def _events(reply: Reply, updates: Updates) -> AsyncIterator[str]:
    yield "".join(reply.opening())
    try:
        async for index, update in updates:
            yield "".join(reply.events(index, update))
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
