"""Declares the options of a request and of a loaded model.

Each is declared only here. The command line and the servers read `OPTIONS` and `SERVER_OPTIONS`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from reprlib import repr as brief
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args

from typing_extensions import Self

from specc.runtime import values
from specc.runtime.errors import SpeccError, UnknownOptionError
from specc.runtime.limits import (
    DEFAULT_MAX_QUEUE,
    DEFAULT_PREFIX_CACHE_SIZE,
    MAX_CACHE_TOKENS,
    MAX_LOGPROBS,
    MAX_PENALTY,
    MAX_TEMPERATURE,
    MAX_TREE_CHARACTERS,
    MAX_TREE_NODES,
    PAGE_SIZE,
)

VERIFIERS = ("auto", "mss", "coupled", "naive")
STRUCTURES = ("json_schema", "regex", "choice", "grammar")


class Option(NamedTuple):
    """What an interface needs to know to offer an option."""

    default: Any
    types: set[Any]  # Those in its annotation, without None.
    check: values.Check | None
    help: str  # The sentence for its flag. An option without one has no flag.
    needs_chat: bool  # Whether it makes sense only for a prompt that goes through the template.

    @property
    def scalar(self) -> type | None:
        """Its type, if it takes nothing but a bool, a number or a string."""
        return next((kind for kind in (bool, int, float, str) if self.types == {kind}), None)


def _option(
    default: Any, check: values.Check | None, help: str = "", needs_chat: bool = False
) -> Any:
    return field(default=default, metadata={"check": check, "help": help, "needs_chat": needs_chat})


def _setting(default: Any, help: str) -> Any:
    """Declares an option of a loaded model, which the code that uses it checks."""
    return _option(default, None, help)


def _declared(owner: Any) -> dict[str, Option]:
    def types(annotation: Any) -> set[Any]:
        is_union = isinstance(annotation, UnionType)
        return {*get_args(annotation)} - {NoneType} if is_union else {annotation}

    return {f.name: Option(f.default, types(f.type), **f.metadata) for f in fields(owner)}


_chat_option = partial(_option, needs_chat=True)
_penalty = values.between(-MAX_PENALTY, MAX_PENALTY)
_alternatives = values.between(0, MAX_LOGPROBS, int)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of one request. docs/usage.md and docs/structure.md describe them."""

    max_tokens: int = _option(512, values.count, "Generate at most this many tokens.")
    min_tokens: int = _option(0, values.count, "Do not end the answer before this many tokens.")
    ignore_eos: bool = _option(False, values.switch, "Go on past the model's end token.")
    stop: str | Sequence[str] = _option(
        (), values.stops, "End the answer before this text. You can give several."
    )
    stop_token_ids: Sequence[int] = _option((), values.token_ids)
    raw: bool = _option(False, None, "Send each prompt as it is, without the chat template.")
    cache_salt: str | None = _option(None, values.salt)
    logprobs: int | None = _option(
        None, _alternatives, "Add log-probabilities to --json, with this many alternatives."
    )
    prompt_logprobs: int | None = _option(None, _alternatives)

    temperature: float = _option(
        0.0,
        values.between(0, MAX_TEMPERATURE),
        "Sample at this temperature; 0 always takes the likeliest token.",
    )
    top_k: int = _option(
        0, values.top_k, "Sample among this many of the likeliest tokens; 0 means all of them."
    )
    top_p: float = _option(
        1.0, values.top_p, "Sample among the likeliest tokens whose probabilities add up to this."
    )
    min_p: float = _option(
        0.0,
        values.between(0, 1),
        "Leave out tokens whose probability is under this share of the likeliest one's.",
    )
    repetition_penalty: float = _option(
        1.0,
        values.between(1 / MAX_PENALTY, MAX_PENALTY),
        "Penalise tokens in the prompt or the answer by this factor; 1 is off.",
    )
    presence_penalty: float = _option(
        0.0, _penalty, "Subtract this from the logit of each token that is in the answer."
    )
    frequency_penalty: float = _option(
        0.0, _penalty, "Subtract this from a token's logit for each time it is in the answer."
    )
    logit_bias: Mapping[int, float] | None = _option(None, values.logit_bias)
    seed: int | None = _option(None, values.seed, "Seed the sampling, so that a run repeats.")

    tree: str = _option(
        "auto",
        None,  # `widths` checks it.
        "Shape the token tree: auto, off, or the children per node at each depth, as in 2,2,1.",
    )
    verify: str = _option(
        "auto",
        values.one_of(VERIFIERS),
        "Choose how sampled drafts are accepted. Each way keeps the model's distribution.",
    )

    json_schema: Mapping[str, Any] | None = _option(
        None, values.json_object, "Answer in JSON that fits the schema in this file."
    )
    regex: str | None = _option(
        None, values.text, "Answer with a match of this regular expression."
    )
    choice: Sequence[str] | None = _option(
        None, values.choices, "Answer with one of these texts. Give the flag for each."
    )
    grammar: str | None = _option(
        None, values.text, "Answer within the Lark or GBNF grammar in this file."
    )

    tools: Sequence[Mapping[str, Any]] = _chat_option(
        (), values.tools, "Offer the functions in this file, a JSON list in OpenAI's form."
    )
    tool_choice: str | Mapping[str, Any] = _chat_option(
        "auto", values.tool_choice, "Call tools: auto, none, required, or one by name."
    )
    parallel_tool_calls: bool = _chat_option(True, values.switch)
    tool_format: str | None = _chat_option(
        None, values.text, "Read tool calls in this format, instead of the chat template's."
    )
    split_reasoning: bool = _chat_option(
        False, values.switch, "Keep the model's thinking apart from every answer's text."
    )
    reasoning_effort: str | None = _chat_option(
        None, values.text, "Tell the chat template how much to think, such as none or high."
    )
    chat_template_kwargs: Mapping[str, Any] | None = _chat_option(
        None, values.json_object, "Give the chat template these variables."
    )
    add_generation_prompt: bool = _chat_option(True, values.switch)
    continue_final_message: bool = _chat_option(False, values.switch)

    def __post_init__(self) -> None:
        for name, option in OPTIONS.items():
            if option.check and (value := getattr(self, name)) is not option.default:
                is_left_out = value is None and option.scalar is None  # An example is stop=None.
                vars(self)[name] = option.default if is_left_out else option.check(name, value)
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

    def replace_unchecked(self, **numbers: int) -> Self:
        """Changes numbers that are known to be valid, without checking a large schema again."""
        changed = copy(self)
        vars(changed).update(numbers)
        return changed

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Makes them from keyword arguments, and suggests a name for one that is misspelled."""
        if unknown := given.keys() - OPTIONS:
            hint = "".join(
                f"; did you mean {n}?" for n in get_close_matches(min(unknown), OPTIONS, 1)
            )
            raise UnknownOptionError(f"there is no option {brief(min(unknown))}{hint}")
        return cls(**given)

    @cached_property
    def widths(self) -> tuple[int, ...] | None:
        """The children per node at each depth of `tree`. It is () for off, and None for auto."""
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
        """Whether the logits reach the temperature with no penalty, bias or mask."""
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
        """Whether the answer must follow a grammar."""
        binds_calls = self.requires_call or not self.parallel_tool_calls
        return self.has_structure or any(binds_calls or f.strict for f in self.functions)

    @property
    def splits_reasoning(self) -> bool:
        """Whether thinking is returned apart. In a plain request it stays in the text."""
        knows_of_it = self.tools or self.reasoning_effort or self.chat_template_kwargs
        return self.split_reasoning or self.has_structure or bool(knows_of_it)


OPTIONS = _declared(Options)


@dataclass(frozen=True)
class Hardware:
    """The hardware that a loaded model may use. None takes the default."""

    threads: int | None = None
    device: str | None = None
    memory_budget: int | str | None = None


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


class DiskOptions(NamedTuple):
    """Where the prefix cache is kept on the disk, and how many bytes it may take."""

    folder: Path
    size: int

    @classmethod
    def of(cls, folder: object, size: object) -> "DiskOptions | None":
        if folder is None:
            if size is not None:
                raise SpeccError("prefix_cache_size needs a prefix_cache_dir")
            return None
        if not (isinstance(folder, str | os.PathLike) and os.fspath(folder)):
            raise SpeccError(f"prefix_cache_dir must be a folder's path, not {brief(folder)}")
        size = DEFAULT_PREFIX_CACHE_SIZE if size is None else size
        return cls(Path(folder).expanduser(), values.byte_size("prefix_cache_size", size))


@dataclass(frozen=True)
class CacheOptions:
    """The size of the KV cache that all requests share, and whether it caches prefixes."""

    tokens: int | None = None  # By default it holds one full context.
    prefix_sharing: bool = True
    tree_nodes: int = MAX_TREE_NODES  # The largest tree that there must be room for.
    fills_gpu: bool = True  # On a GPU, the default size is then most of the free memory.
    disk: DiskOptions | None = None

    def __post_init__(self) -> None:
        if self.disk and not self.prefix_sharing:
            raise SpeccError("prefix_cache_dir needs prefix_sharing, which is turned off")
        if self.tokens is not None and not (
            type(self.tokens) is int and PAGE_SIZE <= self.tokens <= MAX_CACHE_TOKENS
        ):
            raise SpeccError(
                f"cache_tokens must be from {PAGE_SIZE} to {MAX_CACHE_TOKENS:,}, "
                f"not {self.tokens!r:.40}"
            )

    def pages(self, context_length: int) -> int:
        """Returns the cache's size in pages, with room for the largest tree after the text."""
        return pages_for((self.tokens or context_length) + self.tree_nodes)


# Benchmarks and checks use it, so that no request gains from an earlier one.
UNSHARED = CacheOptions(prefix_sharing=False, fills_gpu=False)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The flags that `specc serve` and `specc triton` share. Other commands take some of them."""

    threads: int | None = _setting(None, "Use this many CPU threads, instead of one per core.")
    device: str | None = _setting(
        None, "Run on this device, instead of the first GPU that the bundle can use."
    )
    memory_budget: int | str | None = _setting(
        None, "Stay within this much memory, such as 1GB, by streaming the layers."
    )
    cache_tokens: int | None = _setting(
        None, "Size the KV cache for this many tokens, instead of one context or most of a GPU."
    )
    prefix_sharing: bool = _setting(
        True,
        "Reuse the KV cache of earlier requests that start with the same tokens, and draft from "
        "them.",
    )
    prefix_cache_dir: str | None = _setting(
        None,
        "Also keep cached prefixes in this folder, so that they outlast a restart. That takes "
        "requests with a cache key, or --shared-cache.",
    )
    prefix_cache_size: int | str | None = _setting(
        None, f"Let that folder grow to this size, instead of {DEFAULT_PREFIX_CACHE_SIZE}."
    )
    max_queue: int = _setting(DEFAULT_MAX_QUEUE, "Refuse requests while this many wait.")
    shared_cache: bool = _setting(
        False,
        "Let all requests reuse each other's cached text. Any client can then read another's.",
    )
    generation_config: bool = _setting(
        True, "Take the sampling defaults from the checkpoint's generation_config.json."
    )

    def __post_init__(self) -> None:
        _ = self.cache  # A bad size is refused before the model is compiled or loaded.

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.threads, self.device, self.memory_budget)

    @property
    def cache(self) -> CacheOptions:
        disk = DiskOptions.of(self.prefix_cache_dir, self.prefix_cache_size)
        return CacheOptions(self.cache_tokens, self.prefix_sharing, disk=disk)


SERVER_OPTIONS = _declared(ServerOptions)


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
