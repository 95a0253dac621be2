"""The options of a request and of a loaded model, shared by the API, the CLI and the servers."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cached_property
from itertools import accumulate
from numbers import Integral, Real
from operator import mul
from reprlib import repr as brief
from typing import Any

from typing_extensions import Self

from specc.runtime import values
from specc.runtime.errors import SpeccError, UnknownOptionError
from specc.runtime.limits import (
    MAX_CACHE_TOKENS,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_SALT_LENGTH,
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
    "max_tokens": (Integral, lambda n: n >= 0, "a whole number from 0 up"),
    "min_tokens": (Integral, lambda n: n >= 0, "a whole number from 0 up"),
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
    "prompt_logprobs": _between(0, MAX_LOGPROBS, Integral),
}
_FORMS: dict[str, Callable[[str, object], object]] = {
    "stop": values.stops,
    "stop_token_ids": values.token_ids,
    "logit_bias": values.logit_bias,
    "choice": values.choices,
    "tools": values.tools,
    "tool_choice": values.tool_choice,
    **dict.fromkeys(("json_schema", "chat_template_kwargs"), values.json_object),
    **dict.fromkeys(("regex", "grammar", "tool_format", "reasoning_effort"), values.text),
}
SWITCHES = (
    *("ignore_eos", "parallel_tool_calls", "split_reasoning"),
    *("add_generation_prompt", "continue_final_message"),
)
# Where all values come as text, these stay so even if they look like a number.
TEXT_OPTIONS = ("stop", "tree", "verify", "cache_salt", "regex", "grammar", "tool_choice")
STRUCTURES = ("json_schema", "regex", "choice", "grammar")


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
    min_tokens: int = 0
    ignore_eos: bool = False
    stop_token_ids: Sequence[int] = ()
    logit_bias: Mapping[int, float] | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    tool_format: str | None = None
    split_reasoning: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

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
        for name, form in _FORMS.items():
            if (value := getattr(self, name)) is not (default := getattr(Options, name)):
                object.__setattr__(self, name, default if value is None else form(name, value))
        for name in SWITCHES:
            if getattr(self, name) not in (True, False):
                raise SpeccError(f"{name} must be true or false")
        _ = self.widths
        self._require_agreement()

    def _require_agreement(self) -> None:
        given = [name for name in STRUCTURES if getattr(self, name) is not None]
        if len(given) > 1:
            raise SpeccError(f"give only one of {given[0]} and {given[1]}")
        if self.requires_call and not self.functions:
            raise SpeccError(f"tool_choice {brief(self.tool_choice)} matches none of the tools")
        if self.ignore_eos and self.is_constrained:
            raise SpeccError("a structured answer has an end; leave out ignore_eos")
        if self.min_tokens > self.max_tokens:
            raise SpeccError(f"min_tokens is above max_tokens, which is {self.max_tokens:,}")

    def for_choice(self, seed: int | None, max_tokens: int) -> Self:
        """Unlike `replace`, it does not check a large schema again."""
        changed = copy(self)
        vars(changed).update(seed=seed, max_tokens=max_tokens)
        return changed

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

    @property
    def keeps_logits(self) -> bool:
        """Whether nothing changes or masks them before the temperature."""
        return not (self.has_penalties or self.logit_bias or self.min_tokens or self.is_constrained)

    @cached_property
    def functions(self) -> list[values.Function]:
        """The tools that the answer may call."""
        offered = [*map(values.Function.of, self.tools)]
        if isinstance(self.tool_choice, str):
            return [] if self.tool_choice == "none" else offered
        return [function for function in offered if function.name == self.tool_choice["name"]]

    @property
    def requires_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def has_structure(self) -> bool:
        return any(getattr(self, name) is not None for name in STRUCTURES)

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar must bind the answer."""
        binds_calls = self.requires_call or not self.parallel_tool_calls
        return self.has_structure or any(binds_calls or f.strict for f in self.functions)

    @property
    def splits_reasoning(self) -> bool:
        """Not by itself: a program may count on finding the thinking in a plain answer's text."""
        knows_of_it = self.tools or self.reasoning_effort or self.chat_template_kwargs
        return self.split_reasoning or self.has_structure or bool(knows_of_it)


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
    fills_gpu: bool = True  # whether the default on a GPU is most of its free memory instead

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
UNSHARED = CacheOptions(prefix_sharing=False, fills_gpu=False)


def tree_nodes(widths: Sequence[int]) -> int:
    return sum(accumulate(widths, mul))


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
