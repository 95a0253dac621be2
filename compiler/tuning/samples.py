"""A sample is a context and the target's next four tokens. Each token of an answer starts one.

A drafter is judged by its *ranks*: where it puts each token of an answer, after the true text.
A draft head has a row of ranks for each token: for it and the next ones, from the root before it.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SAMPLE_TOKENS = 4
UNREACHED = np.iinfo(np.int64).max  # It ranks a token beyond a drafter's context or vocabulary.

Ranks = NDArray[np.int64]
Samples = NDArray[np.bool_]  # It marks an answer's samples by their first tokens.


def missed(ranks: Ranks) -> Samples:
    """Marks the samples that the drafter gets wrong. An answer's last samples are shorter."""
    wrong = np.append(ranks > 0, [False] * SAMPLE_TOKENS)
    windows = np.lib.stride_tricks.sliding_window_view(wrong, SAMPLE_TOKENS)
    return np.asarray(windows[: len(ranks)].any(axis=1))


def token_weights(samples: Samples) -> NDArray[np.float32]:
    """Counts the samples that hold each token, so that one pass sums all their losses."""
    counts = np.convolve(np.append(samples, False), np.ones(SAMPLE_TOKENS))
    return counts[: len(samples)].astype(np.float32)


def tokens_per_step(pool: Sequence[Sequence[Ranks]], widths: Sequence[int]) -> float:
    """Simulates greedy decoding of the answers with `--tree WIDTHS`, after each first token."""
    tokens = steps = 0
    for answer in zip(*pool, strict=True):
        position, length = 1, len(answer[0])
        while position < length:
            position += 1 + max(_accepted(ranks, position, widths) for ranks in answer)
            steps += 1
        tokens += max(length - 1, 0)
    return tokens / max(steps, 1)


def _accepted(ranks: Ranks, position: int, widths: Sequence[int]) -> int:
    ahead = ranks[position:] if ranks.ndim == 1 else ranks[position]
    fits = [rank < width for rank, width in zip(ahead, widths, strict=False)]
    return [*fits, False].index(False)
