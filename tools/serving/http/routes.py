"""The routes that use the model. With an API key, only its holders may call them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from typing import TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specc.runtime import SpeccError
from specc.runtime.client import RuntimeClient
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.values import Json
from specc.tools.serving.anthropic.replies import MessagesReply
from specc.tools.serving.anthropic.requests import CountTokensBody, MessagesBody
from specc.tools.serving.choices import join_updates, most_body_bytes
from specc.tools.serving.dialect.bodies import Body
from specc.tools.serving.dialect.errors import ApiError, as_api_error
from specc.tools.serving.dialect.generating import Generating
from specc.tools.serving.dialect.replies import Reply
from specc.tools.serving.http.draining import Drain
from specc.tools.serving.http.intake import Intake
from specc.tools.serving.http.log import Log
from specc.tools.serving.http.monitoring import Monitoring
from specc.tools.serving.http.updates import Updates
from specc.tools.serving.http.watching import USAGE
from specc.tools.serving.openai.replies import ChatReply, CompletionReply
from specc.tools.serving.openai.requests import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from specc.tools.serving.openai.response_events import ResponsesReply
from specc.tools.serving.openai.responses import ResponsesBody
from specc.tools.serving.page.requests import MARKDOWN_ROUTE, MarkdownBody

MESSAGES = "/v1/messages"
Form = TypeVar("Form", bound=Body)
Converting = TokenizeBody | DetokenizeBody | CountTokensBody | MarkdownBody
Route = Callable[[Request], Awaitable[Response]]


class ModelRoutes:
    def __init__(
        self,
        runtime: RuntimeClient,
        names: Sequence[str],
        api_key: str | None,
        log: Log,
        monitoring: Monitoring,
        drain: Drain,
    ) -> None:
        self._runtime, self._names, self._api_key = runtime, names, api_key
        self._log, self._monitoring, self._drain = log, monitoring, drain
        self._intake = Intake(most_body_bytes(runtime))
        now = datetime.now(timezone.utc).replace(microsecond=0)
        self._card = {
            "id": names[0],
            "object": "model",
            "created": int(now.timestamp()),
            "owned_by": "specc",
            "max_model_len": runtime.context_length,
            # Anthropic's clients read these.
            "type": "model",
            "display_name": names[0],
            "created_at": now.isoformat(),
            "max_input_tokens": runtime.context_length,
        }

    def routes(self) -> APIRouter:
        router = APIRouter(dependencies=[Depends(self.authorise)])
        router.post("/v1/chat/completions")(self._generating(ChatBody, ChatReply))
        router.post("/v1/completions")(self._generating(CompletionBody, CompletionReply))
        router.post("/v1/responses")(self._generating(ResponsesBody, ResponsesReply))
        router.post(MESSAGES)(self._generating(MessagesBody, MessagesReply))
        router.post(f"{MESSAGES}/count_tokens")(self._converting(CountTokensBody))
        router.post("/tokenize")(self._converting(TokenizeBody))
        router.post("/detokenize")(self._converting(DetokenizeBody))
        # Parsing holds the GIL, so only one thread may do it, which no other request waits for.
        parser = ThreadPoolExecutor(1, "specc-markdown")
        router.post(MARKDOWN_ROUTE)(self._converting(MarkdownBody, parser))
        router.get("/v1/models")(self.models)
        router.get("/v1/models/{name:path}")(self.model)
        return router

    async def authorise(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        right = self._api_key.encode()
        if not any(secrets.compare_digest(key.strip().encode("latin-1"), right) for key in keys):
            message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
            raise ApiError(401, f"{message}, or as x-api-key", "invalid_api_key")

    async def models(self) -> Json:
        return {"object": "list", "data": [self._card], "has_more": False}

    async def model(self, name: str) -> Json:
        self._require_model(name)
        return self._card

    def _require_model(self, name: str | None) -> None:
        if name not in (None, *self._names):
            message = f"there is no model {name!r:.80}; this server has {self._names[0]!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def _parsed(self, form: type[Form], content: bytes) -> Form:
        body = form.parse(content)
        self._require_model(body.model)
        self._log.ignoring(body.ignored)
        return body

    def _converting(self, form: type[Converting], thread: Executor | None = None) -> Route:
        def answer(content: bytes) -> Response:
            body: Converting = self._parsed(form, content)
            return JSONResponse(body.answer(self._runtime))

        async def route(request: Request) -> Response:
            return await self._intake.take(request, answer, thread)

        return route

    def _generating(self, form: type[Generating], style: type[Reply]) -> Route:
        async def route(request: Request) -> Response:
            if self._drain.refuses:
                raise ApiError(503, "the server is shutting down; try another", "draining")
            return await self._generate(request, form, style)

        return route

    async def _generate(
        self, request: Request, form: type[Generating], style: type[Reply]
    ) -> Response:
        arrival, loop, runtime = time.perf_counter(), asyncio.get_running_loop(), self._runtime

        def submit(content: bytes) -> tuple[Generating, Updates, Reply]:
            runtime.require_room()
            body = self._parsed(form, content)
            updates = Updates(runtime, asked := body.request(runtime), loop)
            return body, updates, style(self._names[0], runtime.vocabulary, body, asked)

        body, updates, reply = await self._intake.take(request, submit)
        request.scope[USAGE] = reply.usage
        timed = self._monitoring.timed(aiter(updates), arrival)
        if body.stream:
            return _EventStream(updates, _events(reply, timed))

        answers: list[list[StreamUpdate]] = [[] for _ in range(updates.answers)]
        async with updates.while_connected(request.receive):
            async for update in timed:
                answers[update.index].append(update)
        # Encoding holds the GIL, and for a large reply `json` would hold it five times as long.
        content = await asyncio.to_thread(lambda: to_json(reply.whole(join_updates(answers))))
        return Response(content, media_type="application/json")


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
        yield "".join(reply.failure(as_api_error(error)))
    else:
        yield "".join(reply.closing())
