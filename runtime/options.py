"""A request's options, validated once for the API and the command line."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from numbers import Integral, Real
from operator import mul
from typing import Any

from specc.runtime.errors import SpeccError

MAX_TREE_NODES = 512
MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
VERIFIERS = ("auto", "mss", "coupled", "naive")

# Each number's type, test and wording. NaN fails every test.
_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda n: n >= 1, "a whole number from 1 up"),
    "temperature": (Real, lambda x: 0 <= x <= 1000, "from 0 to 1000"),
    "top_k": (Integral, lambda n: n >= 0, "a whole number from 0 (no limit) up"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0.01 <= x <= 100, "from 0.01 to 100"),
    "presence_penalty": (Real, lambda x: -100 <= x <= 100, "from -100 to 100"),
    "frequency_penalty": (Real, lambda x: -100 <= x <= 100, "from -100 to 100"),
    "seed": (Integral, lambda n: -(2**63) <= n < 2**64, "a whole number that fits in 64 bits"),
    "logprobs": (Integral, lambda n: 0 <= n <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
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

    def __post_init__(self) -> None:
        for name, (kind, in_range, wording) in _RANGES.items():
            value = getattr(self, name)
            if value is None and getattr(Options, name) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not in_range(value):
                raise SpeccError(f"{name} must be {wording}, not {value!r:.40}")
        if self.verify not in VERIFIERS:
            raise SpeccError(f"verify must be one of {', '.join(VERIFIERS)}, not {self.verify!r}")
        object.__setattr__(self, "stop", _parse_stops(self.stop))
        _ = self.widths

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


def tree_nodes(widths: Sequence[int]) -> int:
    return sum(accumulate(widths, mul))


def _parse_stops(stop: object) -> tuple[str, ...]:
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) for s in stops):
        raise SpeccError("stop must be a string or a list of strings")
    if "" in stops:
        raise SpeccError("a stop string is empty; give it some text, or leave it out")
    if len(stops) > MAX_STOPS or any(len(s) > MAX_STOP_LENGTH for s in stops):
        raise SpeccError(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    return tuple(stops)


def _parse_tree(tree: object) -> tuple[int, ...] | None:
    if tree == "auto":
        return None
    if tree == "off":
        return ()
    parts = tree.split(",") if isinstance(tree, str) else [""]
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
