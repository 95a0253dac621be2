"""What both servers do with a request: several answers to a prompt."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_CHOICES
from specc.runtime.options import Options
from specc.runtime.scheduling.answer import Update
from specc.runtime.scheduling.jobs import Job
from specc.runtime.scheduling.service import Service
from specc.runtime.text.prompts import Prompt

DEFAULT_NAME = "specc"
_GRAMMAR_THREADS = 16


def grammar_threads() -> ThreadPoolExecutor:
    """Requests with a grammar are prepared on these, so that no other waits for a slow compile."""
    return ThreadPoolExecutor(_GRAMMAR_THREADS, "specc-grammar")


def without_defaults(
    fields: Mapping[str, Any], idle: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """Drops nulls, and the values at which features that specc lacks would do nothing."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and value not in idle.get(name, ())
    }


def prepare_choices(
    service: Service, prompts: Sequence[Prompt], n: int, options: Options
) -> list[Job]:
    """`n` jobs for each prompt in turn. With a seed, the i-th of them takes seed + i."""
    if type(n) is not int or not 1 <= n * len(prompts) <= MAX_CHOICES:
        raise SpeccError(f"n times the number of prompts must be from 1 to {MAX_CHOICES}")
    seeds = [None if options.seed is None else (options.seed + i) % 2**64 for i in range(n)]
    choices = [*map(options.with_seed, seeds)]
    # The quick refusals of all the prompts come before the tokenizing of any.
    rendered = [service.encoder.render(prompt, options) for prompt in prompts]
    encoded = map(service.encoder.tokenize, rendered)
    return [service.job(prompt, choice) for prompt in encoded for choice in choices]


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
