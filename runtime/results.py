"""What a request returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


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
    mask_seconds: float = 0.0  # finding the tokens that a grammar allows
    reasoning_tokens: int = 0  # of the new ones, if the thinking was split off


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
    """What is new in a stream. Thinking comes first, and a tool call comes whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.text or self.reasoning or self.tool_calls)


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
    logprobs: list[TokenLogprobs] | None = None  # one for each of token_ids, if asked for
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the prompt's second token on
    reasoning: str | None = None  # if the model thought, and that was split from the text
    tool_calls: list[ToolCall] | None = None  # a list, if the request had tools
