"""What a call of an engine gives back. The logits stay with the engine."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specc.runtime.errors import non_finite_logits
from specc.runtime.results import TokenLogprobs

Indices = NDArray[np.int32]
Logits = NDArray[np.float32]
Features = NDArray[np.float32]


class Candidates(NamedTuple):
    """One row's best tokens, best first."""

    tokens: Indices
    logits: Logits
    probabilities: NDArray[np.float32]


class Scores(Protocol):
    """A call's logits. They stay in the engine's memory, and are valid until its next call."""

    def argmax(self, index: int) -> int:
        """Returns a row's best token, the lowest in a tie. Raises if its logit is not finite."""

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        """Returns each row's best k tokens below `vocab_size`."""

    def row(self, index: int) -> Logits:
        """Returns one row's logits."""

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], count: int
    ) -> list[TokenLogprobs]:
        """Returns each token's log-probability in its row, with that row's best `count` tokens."""
        return [token_logprobs(self.row(r), t, count) for r, t in zip(rows, tokens, strict=True)]

    def features(self) -> Features:
        """Returns a draft head's `features_out`. A target's go to its feature pages instead."""

    def drawn(self, index: int) -> int:
        """Returns the token that the engine chose for a row that had a draw or a shaping."""
        raise TypeError("this engine does not sample tokens")

    def support_probabilities(self, index: int) -> NDArray[np.float32]:
        """Returns the probability of each token in a row's support, and then that of the rest."""
        raise TypeError("this engine does not sample tokens")


def best_token(logits: Logits) -> int:
    token = int(logits.argmax())  # If there is a NaN, this finds it.
    if not math.isfinite(logits[token]):
        raise non_finite_logits()
    return token


def token_logprobs(logits: Logits, token: int, count: int) -> TokenLogprobs:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    count = min(count, len(logits))
    top = np.argpartition(-logits, count - 1)[:count]
    top = top[np.lexsort((top, -logits[top]))]
    return TokenLogprobs(
        token_id=token,
        logprob=float(logprobs[token]),
        top_token_ids=top.tolist(),
        top_logprobs=logprobs[top].tolist(),
    )
