"""Measures how near a runtime's predictions are to those of the fp32 model."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from specc.runtime.engines.scores import Logits
from specc.tools.bench.perplexity import kl_divergence, perplexity_of
from specc.tools.prompts.rows import PromptLine

WINDOW = 256  # It is in tokens.
# llama.cpp's file keeps nothing further below a row's best logit, so every runtime is cut there.
_RANGE = 16

LogitsOf = Callable[[list[int]], Logits]


class Quality(NamedTuple):
    perplexity: float
    divergence: float | None  # The KL divergence from fp32, in nats.


class Passage(NamedTuple):
    """A text that is scored as llama.cpp does it, on the second half of each window."""

    text: str
    windows: list[list[int]]
    reference: Path | None = None  # A file of the fp32 model's `scored_logits`.

    @classmethod
    def of(cls, lines: Sequence[PromptLine], tokenizer: Tokenizer, windows: int) -> "Passage":
        """Joins the longest prompts, which are mostly prose. llama.cpp needs two windows."""
        texts = sorted((line.prompt for line in lines if isinstance(line.prompt, str)), key=len)
        text = "\n\n".join(reversed(texts))[: 16 * WINDOW * windows].strip()
        tokens = tokenizer.encode(text).ids
        start = tokenizer.encode("").ids[:1]  # llama.cpp writes it over each window's first token.
        count = min(windows, (len(tokens) - 1) // WINDOW)
        cut = [start + tokens[index * WINDOW :][len(start) : WINDOW] for index in range(count)]
        return cls(text, cut if count > 1 else [])

    @property
    def first_row(self) -> int:
        return len(self.windows[0]) // 2

    def scored_logits(self, logits_of: LogitsOf) -> Logits:
        """Returns logits of the shape [windows, scored rows, vocabulary]."""
        return np.array([logits_of(window)[self.first_row : -1] for window in self.windows])

    def quality(self, logits_of: LogitsOf) -> Quality:
        scored = self.scored_logits(logits_of)
        return Quality(self.perplexity(scored), self.divergence(scored))

    def perplexity(self, scored: Iterable[Logits]) -> float:
        """Computes it from each window's scored rows."""
        predicted = (window[self.first_row + 1 :] for window in self.windows)
        return perplexity_of(zip(scored, predicted, strict=True))[0]

    def divergence(self, scored: Iterable[Logits]) -> float | None:
        if self.reference is None:
            return None
        pairs = zip(np.load(self.reference, mmap_mode="r"), scored, strict=True)
        return float(np.mean([kl_divergence(_cut(exact), _cut(rows)) for exact, rows in pairs]))


def _cut(logits: Logits) -> Logits:
    cut: Logits = np.maximum(logits, logits.max(axis=-1, keepdims=True) - _RANGE)
    return cut
