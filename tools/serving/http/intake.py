"""Reads a request's body and submits it, so that large bodies delay only each other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import TypeVar

import anyio
from fastapi import Request

from specc.runtime.limits import BODY_SECONDS, MAX_LARGE_BODIES, SMALL_BODY_BYTES
from specc.tools.serving.dialect.errors import ApiError

Prepared = TypeVar("Prepared")


class Intake:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._large_bodies = asyncio.Semaphore(MAX_LARGE_BODIES)
        self._large_thread = ThreadPoolExecutor(1, "specc-large")

    async def take(
        self, request: Request, prepare: Callable[[bytes], Prepared], thread: Executor | None = None
    ) -> Prepared:
        """Reads the body, and calls `prepare` with it on another thread, or on the one given."""
        # Without this, any web page could post a form to a server on loopback.
        kind = request.headers.get("content-type", "").split(";")[0]
        if kind.strip().lower() != "application/json":
            raise ApiError(415, "send the body as Content-Type: application/json")
        async with AsyncExitStack() as held:
            content = await self._read(request, held)
            if thread is None and len(content) > SMALL_BODY_BYTES:
                thread = self._large_thread
            return await asyncio.get_running_loop().run_in_executor(thread, prepare, content)

    async def _read(self, request: Request, held: AsyncExitStack) -> bytes:
        chunks, size = [], 0
        try:
            with anyio.fail_after(BODY_SECONDS):
                async for chunk in request.stream():
                    if size <= SMALL_BODY_BYTES < size + len(chunk):
                        await held.enter_async_context(self._large_bodies)
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > self._most_bytes:
                        raise ApiError(413, f"the body is larger than {self._most_bytes >> 20} MiB")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
        return b"".join(chunks)
