"""What a request returns."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Stats:
    prompt_tokens: int
    new_tokens: int
    # Passes of the target that gave tokens. The prompt's last pass is one: it gives the first.
    target_steps: int
    # Until the first token, and from there on. Neither counts time that the caller spends.
    prefill_seconds: float
    decode_seconds: float


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    stats: Stats
