"""The caller's end of a running request, for threads and for asyncio."""

import asyncio
import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from specc.runtime.errors import SpeccError, as_failure
from specc.runtime.limits import MAX_SEQUENCES
from specc.runtime.results import Delta, Result
from specc.runtime.scheduling.jobs import Job, Ticket
from specc.runtime.scheduling.messages import Message, StreamUpdate
from specc.runtime.scheduling.service import Service

Post = Callable[[Message | None], None]  # None only wakes the reader.
Started = TypeVar("Started")


def poster(loop: asyncio.AbstractEventLoop, messages: asyncio.Queue[Message | None]) -> Post:
    """Returns a function with which any thread can add to an event loop's queue."""

    def post(message: Message | None) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody is reading.
            loop.call_soon_threadsafe(messages.put_nowait, message)

    return post


class _Stream:
    """Reads one answer's messages from an unbounded queue, so a slow reader holds up nobody."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._ticket = Ticket(post)
        self._cancel = weakref.finalize(self, self._ticket.cancel)
        self._is_open = True
        self._outcome: Result | SpeccError | None = None

    def close(self) -> None:
        self._is_open = False
        self._cancel()
        self._post(None)

    def _take(self, message: Message | None) -> StreamUpdate | None:
        """Returns the message if it adds anything to the answer."""
        if not self._is_open:
            return None
        if isinstance(message, StreamUpdate):
            if message.result is not None:
                self._outcome, self._is_open = message.result, False
            return None if message.is_empty else message
        if isinstance(message, SpeccError):
            self._outcome = message
            self.close()
            raise as_failure(message)
        return None

    def _whole(self) -> Result:
        if isinstance(self._outcome, SpeccError):
            raise as_failure(self._outcome)
        if self._outcome is None:
            raise SpeccError("this stream ended early, so it has no result")
        return self._outcome


class Stream(_Stream, Iterator[str]):
    """An answer's text, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, service: Service, job: Job) -> None:
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._reading = threading.Lock()  # Without it, a second reader could wait for ever.
        super().__init__(self._messages.put)
        service.submit([job], self._ticket)

    def __next__(self) -> str:
        while update := self._next_update():
            if update.text:
                return update.text
        raise StopIteration

    def deltas(self) -> Iterator[Delta]:
        """Yields the thinking and the tool calls as well as the text."""
        while update := self._next_update():
            yield _delta(update)

    def _next_update(self) -> StreamUpdate | None:
        with self._reading:
            while self._is_open:
                if update := self._take(self._messages.get()):
                    return update
        return None

    def result(self) -> Result:
        """Finishes the answer, if it is not finished yet, and returns all of it."""
        while self._next_update():
            pass
        return self._whole()


class AsyncStream(_Stream, AsyncIterator[str]):
    """A `Stream` for `async for`."""

    def __init__(self, service: Service, job: Job | Callable[[], Job]) -> None:
        """If `job` is a function that makes the job, another thread calls it."""
        loop = asyncio.get_running_loop()
        self._messages: asyncio.Queue[Message | None] = asyncio.Queue()
        self._reading = asyncio.Lock()
        super().__init__(poster(loop, self._messages))
        if callable(job):
            loop.run_in_executor(None, _submit_later, service, job, self._ticket)
        else:
            service.submit([job], self._ticket)

    async def __anext__(self) -> str:
        while update := await self._next_update():
            if update.text:
                return update.text
        raise StopAsyncIteration

    async def deltas(self) -> AsyncIterator[Delta]:
        while update := await self._next_update():
            yield _delta(update)

    async def _next_update(self) -> StreamUpdate | None:
        async with self._reading:
            while self._is_open:
                if update := self._take(await self._messages.get()):
                    return update
        return None

    async def result(self) -> Result:
        async for _ in self:
            pass
        return self._whole()


def _delta(update: StreamUpdate) -> Delta:
    return Delta(text=update.text, reasoning=update.reasoning, tool_calls=[*update.tool_calls])


def _submit_later(service: Service, prepare: Callable[[], Job], ticket: Ticket) -> None:
    try:
        if not ticket.cancelled:
            service.submit([prepare()], ticket)
    except Exception as error:
        ticket.listener(as_failure(error))


def start_ahead(unstarted: Iterator[Started]) -> Iterator[Started]:
    """Starts streams well before they are read, so the batch stays full behind a long answer."""
    started = deque(islice(unstarted, 4 * MAX_SEQUENCES))
    while started:
        yield started.popleft()
        started.extend(islice(unstarted, 1))
