"""The options of a request and of a loaded model, shared by the API, the CLI and the servers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cached_property
from itertools import accumulate
from numbers import Integral, Real
from operator import mul
from reprlib import repr as brief
from typing import Any, Self

from specc.runtime.errors import SpeccError, UnknownOptionError
from specc.runtime.limits import (
    MAX_CACHE_TOKENS,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TEMPERATURE,
    MAX_TREE_CHARACTERS,
    MAX_TREE_NODES,
    PAGE_SIZE,
)

VERIFIERS = ("auto", "mss", "coupled", "naive")

_Range = tuple[type, Callable[[Any], bool], str]  # a type, a test that NaN fails, and its wording
_PLAIN_TYPES: dict[type, type] = {Integral: int, Real: float, str: str}


def _between(low: float, high: float, kind: type = Real) -> _Range:
    return kind, lambda value: low <= value <= high, f"from {low} to {high}"


_RANGES: dict[str, _Range] = {
    "max_tokens": (Integral, lambda n: n >= 1, "a whole number from 1 up"),
    "temperature": _between(0, MAX_TEMPERATURE),
    "top_k": (Integral, lambda n: n >= 0, "a whole number from 0 (no limit) up"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": _between(0, 1),
    "repetition_penalty": _between(1 / MAX_PENALTY, MAX_PENALTY),
    "presence_penalty": _between(-MAX_PENALTY, MAX_PENALTY),
    "frequency_penalty": _between(-MAX_PENALTY, MAX_PENALTY),
    "seed": (Integral, lambda n: -(2**63) <= n < 2**64, "a whole number that fits in 64 bits"),
    "cache_salt": (
        str,
        lambda text: 0 < len(text) <= MAX_SALT_LENGTH,
        f"a string of 1 to {MAX_SALT_LENGTH:,} characters",
    ),
    "logprobs": _between(0, MAX_LOGPROBS, Integral),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int = 512
    raw: bool = False
    stop: str | Sequence[str] = ()
    logprobs: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    tree: str = "auto"
    verify: str = "auto"
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name, (kind, in_range, wording) in _RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(Options, name) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not in_range(value):
                raise SpeccError(f"{name} must be {wording}, not {brief(value)}")
            # NumPy's numbers wrap around, and have other methods.
            object.__setattr__(self, name, _PLAIN_TYPES[kind](value))
        if not isinstance(self.verify, str) or self.verify not in VERIFIERS:
            choices = ", ".join(VERIFIERS)
            raise SpeccError(f"verify must be one of {choices}, not {brief(self.verify)}")
        object.__setattr__(self, "stop", _parse_stops(self.stop))
        _ = self.widths

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        names = [option.name for option in fields(cls)]
        if unknown := given.keys() - names:
            hint = "".join(
                f"; did you mean {n}?" for n in get_close_matches(min(unknown), names, 1)
            )
            raise UnknownOptionError(f"there is no option {brief(min(unknown))}{hint}")
        return cls(**given)

    @cached_property
    def widths(self) -> tuple[int, ...] | None:
        """The children at each depth that `tree` spells: none for "off", and None for "auto"."""
        return _parse_tree(self.tree)

    @property
    def method(self) -> str:
        """The verifier that runs: greedy, mss, coupled or naive."""
        if self.temperature == 0:
            return "greedy"
        if self.verify == "auto":
            return "mss" if self.seed is None else "coupled"
        return self.verify

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Hardware:
    """What a bundle may use. None takes the default."""

    threads: int | None = None
    device: str | None = None
    memory_budget: int | str | None = None


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


@dataclass(frozen=True)
class CacheOptions:
    tokens: int | None = None  # for all requests together; by default, one full context
    prefix_sharing: bool = True
    tree_nodes: int = MAX_TREE_NODES  # the most that there is room for

    def __post_init__(self) -> None:
        if self.tokens is not None and not (
            type(self.tokens) is int and PAGE_SIZE <= self.tokens <= MAX_CACHE_TOKENS
        ):
            raise SpeccError(
                f"cache_tokens must be from {PAGE_SIZE} to {MAX_CACHE_TOKENS:,}, "
                f"not {self.tokens!r:.40}"
            )

    def pages(self, context_length: int) -> int:
        """With room for the largest tree after the context."""
        return pages_for((self.tokens or context_length) + self.tree_nodes)


# For measurements and checks, in which no run may lean on another.
UNSHARED = CacheOptions(prefix_sharing=False)


def tree_nodes(widths: Sequence[int]) -> int:
    return sum(accumulate(widths, mul))


def _parse_stops(stop: object) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(
        isinstance(s, str) for s in stops[: MAX_STOPS + 1]
    ):
        raise SpeccError("stop must be a string or a list of strings")
    if len(stops) > MAX_STOPS or any(len(s) > MAX_STOP_LENGTH for s in stops):
        raise SpeccError(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    if "" in stops:
        raise SpeccError("a stop string is empty; give it some text, or leave it out")
    return tuple(stops)


def _parse_tree(tree: object) -> tuple[int, ...] | None:
    if not isinstance(tree, str):
        raise SpeccError(f"tree {brief(tree)} is malformed; give a string, such as auto or 2,2,1")
    if tree in ("auto", "off"):
        return None if tree == "auto" else ()
    if len(tree) > MAX_TREE_CHARACTERS:
        raise SpeccError(f"tree has more than {MAX_TREE_CHARACTERS:,} characters")
    parts = tree.split(",")
    if not all(re.fullmatch(r"\s*[1-9][0-9]{0,17}\s*", part) for part in parts):
        raise SpeccError(
            f"tree {tree!r:.40} is malformed; use auto, off, or each depth's children, like 2,2,1"
        )
    widths = tuple(map(int, parts))
    if len(widths) > MAX_TREE_NODES or tree_nodes(widths) > MAX_TREE_NODES:
        raise SpeccError(
            f"tree {tree!r:.40} has more than {MAX_TREE_NODES} nodes; make it narrower or shallower"
        )
    return widths
