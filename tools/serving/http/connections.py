"""Bounds the open connections, and closes those that send no request. uvicorn does neither."""

import asyncio
from typing import ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from specc.runtime.limits import IDLE_SECONDS


def guarded_protocol(limit: int) -> type[asyncio.Protocol]:
    class Connection(H11Protocol):
        # The connection that has gone longest without an answer comes first.
        open: ClassVar[dict["Connection", asyncio.TimerHandle]] = {}

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._start_waiting()
            if len(self.open) > limit:  # At worst, this new connection is dropped.
                next(each for each in self.open if each.waits_for_its_client)._drop()

        def connection_lost(self, error: Exception | None) -> None:
            self._forget()
            super().connection_lost(error)

        def on_response_complete(self) -> None:
            if self in self.open:
                self._start_waiting()
            super().on_response_complete()

        @property
        def is_idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        @property
        def waits_for_its_client(self) -> bool:
            return self.is_idle or self.cycle.more_body or self.flow.write_paused

        def _start_waiting(self) -> None:
            """Sets the deadline for the next request's headers, however slowly they trickle in."""
            self._forget()
            self.open[self] = self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

        def _close_if_idle(self) -> None:
            if self.is_idle:
                self.transport.close()  # It closes once the last answer has been read.

        def _drop(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            if timer := self.open.pop(self, None):
                timer.cancel()

    return Connection
