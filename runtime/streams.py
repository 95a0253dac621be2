"""The caller's end of a running request, for threads and for asyncio."""

import asyncio
import queue
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import TypeVar

from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_SEQUENCES
from specc.runtime.results import Result
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.service import Job, Service

_Event = tuple[int, Update | SpeccError] | None  # None wakes a reader when its feed is closed
Started = TypeVar("Started")


class _Feed:
    """The updates of jobs that were submitted together. Closing or dropping it cancels them.

    Its queue has no bound, so a slow reader holds up nobody; `max_tokens` bounds what piles up.
    """

    def __init__(
        self, service: Service, jobs: Sequence[Job], post: Callable[[_Event], None]
    ) -> None:
        self._post = post
        self._unfinished = len(jobs)
        cancelled = service.submit(jobs, lambda index, update: post((index, update)))
        self._cancel = weakref.finalize(self, cancelled.set)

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
            raise update
        if update.result is not None:
            self._unfinished -= 1
        return index, update


class Feed(_Feed, Iterator[tuple[int, Update]]):
    def __init__(self, service: Service, jobs: Sequence[Job]) -> None:
        self._queue: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        super().__init__(service, jobs, self._queue.put)

    def __next__(self) -> tuple[int, Update]:
        if self._unfinished > 0 and (opened := self._open(self._queue.get())):
            return opened
        raise StopIteration


class AsyncFeed(_Feed, AsyncIterator[tuple[int, Update]]):
    def __init__(self, service: Service, jobs: Sequence[Job]) -> None:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[_Event] = asyncio.Queue()

        def post(event: _Event) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._queue = events
        super().__init__(service, jobs, post)

    async def __anext__(self) -> tuple[int, Update]:
        if self._unfinished > 0 and (opened := self._open(await self._queue.get())):
            return opened
        raise StopAsyncIteration


class _Stream:
    _feed: _Feed
    _result: Result | None = None

    def close(self) -> None:
        self._feed.close()

    def _whole(self) -> Result:
        if self._result is None:
            raise SpeccError("this stream ended early, so it has no result")
        return self._result


class Stream(_Stream, Iterator[str]):
    """An answer's text, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, service: Service, job: Job) -> None:
        self._feed: Feed = Feed(service, [job])

    def __next__(self) -> str:
        for _, update in self._feed:
            self._result = update.result
            if update.text:
                return update.text
        raise StopIteration

    def result(self) -> Result:
        """Finishes the answer, if it is not finished yet, and returns all of it."""
        for _ in self:
            pass
        return self._whole()


class AsyncStream(_Stream, AsyncIterator[str]):
    """A `Stream` for `async for`."""

    def __init__(self, service: Service, job: Job) -> None:
        self._feed: AsyncFeed = AsyncFeed(service, [job])

    async def __anext__(self) -> str:
        async for _, update in self._feed:
            self._result = update.result
            if update.text:
                return update.text
        raise StopAsyncIteration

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
