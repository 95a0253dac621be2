"""Brings a request's updates to the event loop, and aborts the request if its client goes."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from specc.runtime.client import RuntimeClient
from specc.runtime.errors import SpeccError, as_failure
from specc.runtime.scheduling.messages import GenerationRequest, Message, Queued, StreamUpdate
from specc.runtime.streams import poster


class Updates:
    """Submits a request, from any thread, and yields its updates inside `while_connected`."""

    def __init__(
        self, runtime: RuntimeClient, request: GenerationRequest, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.answers = request.answers
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._is_connected = True
        self._abort = weakref.finalize(self, runtime.abort, request.id)
        runtime.submit(request, poster(loop, self._messages))

    @asynccontextmanager
    async def while_connected(self, receive: Receive) -> AsyncIterator[None]:
        """Enters once the request is queued, so that a bad grammar raises before any reply."""
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self._next()
            yield
        finally:
            watcher.cancel()
            self._abort()

    async def __aiter__(self) -> AsyncIterator[StreamUpdate]:
        unfinished = self.answers
        while unfinished:
            if isinstance(update := await self._next(), StreamUpdate):
                unfinished -= update.result is not None
                yield update
                await asyncio.sleep(0)  # A backlog of updates would otherwise block the loop.

    async def _next(self) -> Queued | StreamUpdate:
        message = await self._messages.get()
        if message is None or not self._is_connected:
            raise ClientDisconnect
        if isinstance(message, SpeccError):
            self._abort()  # The other answers are of no use now.
            raise as_failure(message)
        return message

    async def _watch(self, receive: Receive) -> None:
        """Notices that the client has gone even while nothing is sent to it, as in the queue."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_connected = False
        self._abort()
        self._messages.put_nowait(None)
