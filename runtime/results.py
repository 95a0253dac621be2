"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class DrafterStats:
    proposed: int  # nodes of its own that the target scored
    won: int  # tokens of the answer; one that several drafters proposed counts for one of them
    skipped_steps: int  # steps in which it was not asked, because it would not have paid


@dataclass(frozen=True, kw_only=True)
class Stats:
    prompt_tokens: int
    new_tokens: int
    # Passes of the target that gave tokens. The prompt's last pass is one: it gives the first.
    target_steps: int
    # From leaving the queue until the first token, and from there on, however slow the caller is.
    prefill_seconds: float
    decode_seconds: float
    drafted_nodes: int  # scored by the target, over all steps
    drafters: dict[str, DrafterStats]
    cached_tokens: int = 0  # of the prompt, which were in the cache and so needed no prefill
    queued_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """The target's own log-probabilities at one position, before temperature and penalties."""

    token_id: int
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None  # one for each of token_ids, if asked for
