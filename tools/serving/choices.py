"""The steps that both servers take to make a request, and to gather its answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.client import RuntimeClient
from specc.runtime.limits import (
    MAX_BODY_BYTES,
    MAX_BODY_VALUES,
    MAX_CHOICES,
    MAX_IMAGE_BODY_BYTES,
    MAX_REPLY_TOKENS,
)
from specc.runtime.options import Options
from specc.runtime.scheduling.messages import GenerationRequest, StreamUpdate
from specc.runtime.text.prompts import Prompt

DEFAULT_NAME = "specc"


def most_body_bytes(runtime: RuntimeClient) -> int:
    return MAX_IMAGE_BODY_BYTES if runtime.sees else MAX_BODY_BYTES


def require_few_values(content: bytes, name: str) -> None:
    """Counts values without parsing, since a parsed value can take a hundred times its bytes."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (
        unescaped.count(b'"') > 4 * MAX_BODY_VALUES  # A named string has four quotes.
        or sum(map(b"".join(unescaped.split(b'"')[::2]).count, b",[{")) > MAX_BODY_VALUES
    ):
        raise SpeccError(f"{name} holds more than {MAX_BODY_VALUES:,} JSON values")


def without_defaults(
    fields: Mapping[str, Any], idle: Mapping[str, Sequence[Any]] = {}
) -> dict[str, Any]:
    """Drops nulls, and the values at which features that specc lacks would do nothing."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and value not in idle.get(name, ())
    }


def with_aliases(fields: Mapping[str, Any], runtime: RuntimeClient) -> dict[str, Any]:
    """Rewrites OpenAI's `prompt_cache_key`, and other servers' special values, as options."""
    options = dict(fields)
    if options.get("top_k") == -1:  # It must override a checkpoint's default, as 0 does.
        options["top_k"] = 0
    if options.get("top_p") == 0:  # Only the likeliest token is left.
        options |= {"top_p": 1, "top_k": 1}
    if options.get("max_tokens") == -1:
        options["max_tokens"] = runtime.context_length
    if (key := options.pop("prompt_cache_key", None)) and not runtime.shared_cache:
        options.setdefault("cache_salt", key)
    return options


def make_request(
    runtime: RuntimeClient, prompts: Sequence[Prompt], n: int, options: Options, echoes: bool
) -> GenerationRequest:
    """Tokenizes the prompts, and keeps the whole reply within its limits."""
    if type(n) is not int or not 1 <= n * len(prompts) <= MAX_CHOICES:
        raise SpeccError(f"n times the number of prompts must be from 1 to {MAX_CHOICES}")
    encoded = runtime.encode(prompts, options)
    echoed = n * sum(len(prompt.tokens) for prompt in encoded) if echoes else 0
    max_tokens = _tokens_that_fit(options, n * len(prompts), echoed)
    return GenerationRequest(encoded, options.replace_unchecked(max_tokens=max_tokens), n)


def _tokens_that_fit(options: Options, choices: int, echoed: int) -> int:
    """Returns how long each answer may be, if the whole reply is to stay within its limit."""
    room = (MAX_REPLY_TOKENS // (1 + (options.logprobs or 0)) - echoed) // choices
    if room < max(options.min_tokens, min(options.max_tokens, 1)):
        raise SpeccError(
            f"the reply would hold more than {MAX_REPLY_TOKENS:,} tokens, with its echoes and "
            "alternatives; ask for fewer choices, prompts or logprobs"
        )
    return min(options.max_tokens, room)


def join_updates(answers: Sequence[Sequence[StreamUpdate]]) -> list[StreamUpdate]:
    """Merges each answer's updates into one."""
    return [_joined(index, updates) for index, updates in enumerate(answers)]


def _joined(index: int, updates: Sequence[StreamUpdate]) -> StreamUpdate:
    return StreamUpdate(
        index=index,
        text="".join(update.text for update in updates),
        reasoning="".join(update.reasoning for update in updates),
        tool_calls=[call for update in updates for call in update.tool_calls],
        prompt_logprobs=[entry for update in updates for entry in update.prompt_logprobs],
        end_logprobs=updates[-1].end_logprobs if updates else [],
        token_ids=[token for update in updates for token in update.token_ids],
        offsets=[offset for update in updates for offset in update.offsets],
        text_start=updates[-1].text_start if updates else 0,
        winners=[winner for update in updates for winner in update.winners],
        steps=updates[-1].steps if updates else 0,
        logprobs=[entry for update in updates for entry in update.logprobs],
        call_pieces=[piece for update in updates for piece in update.call_pieces],
        cut_call=updates[-1].cut_call if updates else "",
        stop=updates[-1].stop if updates else None,
        result=updates[-1].result if updates else None,
    )
