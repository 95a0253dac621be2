"""What both servers do with a request: several answers to a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_CHOICES, MAX_REPLY_TOKENS
from specc.runtime.options import Options
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.text.prompts import Prompt

DEFAULT_NAME = "specc"


def without_defaults(
    fields: Mapping[str, Any], idle: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """Drops nulls, and the values at which features that specc lacks would do nothing."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and value not in idle.get(name, ())
    }


def with_aliases(fields: Mapping[str, Any], service: Service) -> dict[str, Any]:
    """A request's own options, with OpenAI's and vLLM's other spellings as specc's."""
    options = dict(fields)
    if options.get("top_k") == -1:  # It must override a checkpoint's default, as 0 does.
        options["top_k"] = 0
    if (key := options.pop("prompt_cache_key", None)) and not service.shared_cache:
        options.setdefault("cache_salt", key)
    return options


def prepare_choices(
    service: Service, prompts: Sequence[Prompt], n: int, options: Options, echoes: bool
) -> list[Job]:
    """`n` jobs for each prompt in turn. With a seed, the i-th of them takes seed + i."""
    if type(n) is not int or not 1 <= n * len(prompts) <= MAX_CHOICES:
        raise SpeccError(f"n times the number of prompts must be from 1 to {MAX_CHOICES}")
    seeds = [None if options.seed is None else (options.seed + i) % 2**64 for i in range(n)]
    # The quick refusals of all the prompts come before the tokenizing of any.
    rendered = [service.encoder.render(prompt, options) for prompt in prompts]
    encoded = [*map(service.encoder.tokenize, rendered)]
    echoed = n * sum(len(prompt.tokens) for prompt in encoded) if echoes else 0
    max_tokens = _tokens_that_fit(options, n * len(prompts), echoed)
    return service.jobs(encoded, [options.for_choice(seed, max_tokens) for seed in seeds])


def _tokens_that_fit(options: Options, choices: int, echoed: int) -> int:
    """An answer ends where the reply is full, as it does where the context is."""
    room = (MAX_REPLY_TOKENS // (1 + (options.logprobs or 0)) - echoed) // choices
    if room < max(options.min_tokens, min(options.max_tokens, 1)):
        raise SpeccError(
            f"the reply would hold more than {MAX_REPLY_TOKENS:,} tokens, with its echoes and "
            "alternatives; ask for fewer choices, prompts or logprobs"
        )
    return min(options.max_tokens, room)


def join_updates(updates: Sequence[Update]) -> Update:
    """One job's updates as one."""
    return Update(
        text="".join(update.text for update in updates),
        reasoning="".join(update.reasoning for update in updates),
        tool_calls=[call for update in updates for call in update.tool_calls],
        prompt_logprobs=[entry for update in updates for entry in update.prompt_logprobs],
        end_logprobs=updates[-1].end_logprobs if updates else [],
        token_ids=[token for update in updates for token in update.token_ids],
        offsets=[offset for update in updates for offset in update.offsets],
        winners=[winner for update in updates for winner in update.winners],
        steps=updates[-1].steps if updates else 0,
        logprobs=[entry for update in updates for entry in update.logprobs],
        result=updates[-1].result if updates else None,
    )
