"""The caller's end of a running request, for threads and for asyncio."""

import asyncio
import queue
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from specc.runtime.errors import SpeccError, as_failure
from specc.runtime.limits import MAX_SEQUENCES
from specc.runtime.results import Delta, Result
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.jobs import Job, Ticket
from specc.runtime.scheduling.service import Service

_Event = tuple[int, Update | SpeccError] | None  # None wakes a reader when its feed is closed
Started = TypeVar("Started")


class _Feed:
    """The updates of jobs that were submitted together. Closing or dropping it cancels them.

    Its queue has no bound, so a slow reader holds up nobody; `max_tokens` bounds what piles up.
    """

    def __init__(self, jobs: int, post: Callable[[_Event], None]) -> None:
        self.error: SpeccError | None = None
        self._post = post
        self._unfinished = jobs
        self._ticket = Ticket(lambda index, update: post((index, update)))
        self._cancel = weakref.finalize(self, self._ticket.cancel)

    def close(self) -> None:
        self._unfinished = 0
        self._cancel()
        self._post(None)

    def _open(self, event: _Event) -> tuple[int, Update] | None:
        if event is None or not self._unfinished:
            return None
        index, update = event
        if isinstance(update, SpeccError):
            self.close()
            self.error = update
            raise as_failure(update)
        if update.result is not None:
            self._unfinished -= 1
        return index, update


class Feed(_Feed, Iterator[tuple[int, Update]]):
    def __init__(self, service: Service, jobs: Sequence[Job]) -> None:
        self._queue: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        super().__init__(len(jobs), self._queue.put)
        service.submit(jobs, self._ticket)

    def __next__(self) -> tuple[int, Update]:
        if self._unfinished > 0 and (opened := self._open(self._queue.get())):
            return opened
        raise StopIteration


class AsyncFeed(_Feed, AsyncIterator[tuple[int, Update]]):
    def __init__(self, service: Service, jobs: Sequence[Job] | Callable[[], Job]) -> None:
        """A function that makes a job is called on another thread."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[_Event] = asyncio.Queue()

        def post(event: _Event) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._queue = events
        super().__init__(1 if callable(jobs) else len(jobs), post)
        if callable(jobs):
            loop.run_in_executor(None, _submit_later, service, jobs, self._ticket)
        else:
            service.submit(jobs, self._ticket)

    async def __anext__(self) -> tuple[int, Update]:
        if self._unfinished > 0 and (opened := self._open(await self._queue.get())):
            return opened
        raise StopAsyncIteration


def _submit_later(service: Service, prepare: Callable[[], Job], ticket: Ticket) -> None:
    try:
        if not ticket.cancelled:
            service.submit([prepare()], ticket)
    except Exception as error:
        ticket.listener(0, as_failure(error))


class _Stream:
    _feed: _Feed
    _result: Result | None = None

    def close(self) -> None:
        self._feed.close()

    def _note(self, update: Update) -> Delta:
        self._result = update.result
        return Delta(text=update.text, reasoning=update.reasoning, tool_calls=update.tool_calls)

    def _whole(self) -> Result:
        if self._feed.error is not None:
            raise as_failure(self._feed.error)
        if self._result is None:
            raise SpeccError("this stream ended early, so it has no result")
        return self._result


class Stream(_Stream, Iterator[str]):
    """An answer's text, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, service: Service, job: Job) -> None:
        self._feed: Feed = Feed(service, [job])
        self._reading = threading.Lock()  # or a second reader would wait for a taken update

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.text)

    def deltas(self) -> Iterator[Delta]:
        """Read it in place of the text, to get the thinking and the tool calls too."""
        while True:
            with self._reading:
                if (event := next(self._feed, None)) is None:
                    return
                delta = self._note(event[1])
            if not delta.is_empty:
                yield delta

    def result(self) -> Result:
        """Finishes the answer, if it is not finished yet, and returns all of it."""
        for _ in self:
            pass
        return self._whole()


class AsyncStream(_Stream, AsyncIterator[str]):
    """A `Stream` for `async for`."""

    def __init__(self, service: Service, job: Job | Callable[[], Job]) -> None:
        self._feed: AsyncFeed = AsyncFeed(service, job if callable(job) else [job])
        self._reading = asyncio.Lock()

    async def __anext__(self) -> str:
        while delta := await self._next_delta():
            if delta.text:
                return delta.text
        raise StopAsyncIteration

    async def deltas(self) -> AsyncIterator[Delta]:
        while delta := await self._next_delta():
            yield delta

    async def _next_delta(self) -> Delta | None:
        async with self._reading:
            async for _, update in self._feed:
                if not (delta := self._note(update)).is_empty:
                    return delta
        return None

    async def result(self) -> Result:
        async for _ in self:
            pass
        return self._whole()


def start_ahead(unstarted: Iterator[Started]) -> Iterator[Started]:
    """Draws streams well before they are read, so that the batch stays full behind a long one."""
    started = deque(islice(unstarted, 4 * MAX_SEQUENCES))
    while started:
        yield started.popleft()
        started.extend(islice(unstarted, 1))
