"""The types in which a request returns its answer and its statistics."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True)
class DrafterStats:
    proposed: int  # The number of its nodes that the target scored.
    won: int  # The answer's tokens that it drafted. Each token counts for one drafter only.
    skipped_steps: int  # The steps in which it was not asked, because it would not have paid.


@dataclass(frozen=True, kw_only=True)
class Stats:
    prompt_tokens: int
    new_tokens: int
    # The target's passes that gave tokens. The last pass of the prefill gives the first token.
    target_steps: int
    # The times from the queue to the first token, and from there on. A slow reader adds nothing.
    prefill_seconds: float
    decode_seconds: float
    drafted_nodes: int  # The nodes that the target scored, over all steps.
    drafters: dict[str, DrafterStats]
    cached_tokens: int = 0  # The prompt's tokens that were cached, and so needed no prefill.
    queued_seconds: float = 0.0
    mask_seconds: float = 0.0  # The time spent on finding the tokens that a grammar allows.
    reasoning_tokens: int = 0  # The new tokens that are thinking, if that was split off.
    draft_prefill_seconds: float = 0.0  # The part of decoding in which drafters read the prompt.


@dataclass(frozen=True, kw_only=True)
class TokenLogprobs:
    """The target's own log-probabilities at one position, before temperature and penalties."""

    token_id: int
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of a stream. Thinking comes first, and a tool call comes whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None  # If requested, there is one for each token.
    prompt_logprobs: list[TokenLogprobs] | None = None  # They begin at the prompt's second token.
    reasoning: str | None = None  # The model's thinking, if it was split from the text.
    tool_calls: list[ToolCall] | None = None  # It is a list if the request had tools.
