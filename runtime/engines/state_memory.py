"""Copies parts of an engine's states to the host and back, so that a disk can keep them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from specc.runtime.system import Bytes


class Span(NamedTuple):
    """Some bytes of one state, and the host memory that they go to or come from."""

    state: str
    offset: int
    host: Bytes


class StateMemory(Protocol):
    # It names the code that computes the states. Other code may order or round them differently.
    maker: str

    def read(self, spans: Sequence[Span]) -> None:
        """Fills the host memory, with all that the passes started so far have written."""

    def write(self, spans: Sequence[Span]) -> None:
        """Fills the states, after the passes started so far and before any later one."""


class HostMemory:
    def __init__(self, maker: str, states: Mapping[str, Bytes]) -> None:
        self.maker = maker
        self._states = states

    def read(self, spans: Sequence[Span]) -> None:
        for state, offset, host in spans:
            host[:] = self._states[state][offset : offset + len(host)]

    def write(self, spans: Sequence[Span]) -> None:
        for state, offset, host in spans:
            self._states[state][offset : offset + len(host)] = host
