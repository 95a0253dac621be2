"""Tells how far a server has got with shutting down."""

from math import inf
from time import monotonic

from specc.runtime.limits import SHUTDOWN_SECONDS


class Drain:
    """A draining server first goes on for `delay` seconds, in which routers notice it.

    It then refuses new requests, and ends when the last one has.
    """

    def __init__(self, delay: float = 0) -> None:
        self.under_way = 0
        self._delay = delay
        self._refuses_at = inf

    def begin(self) -> None:
        self._refuses_at = min(self._refuses_at, monotonic() + self._delay)

    @property
    def has_begun(self) -> bool:
        return self._refuses_at < inf

    @property
    def refuses(self) -> bool:
        return monotonic() >= self._refuses_at

    @property
    def seconds_left(self) -> float:
        return self._refuses_at + SHUTDOWN_SECONDS - monotonic()

    @property
    def is_done(self) -> bool:
        return self.refuses and (not self.under_way or self.seconds_left <= 0)
