"""Computes a model's logits for a text, and from those its perplexity and KL divergence."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.loading import open_bundle
from specc.runtime.engines.scores import Logits, token_logprobs
from specc.runtime.execution.runner import Runner, open_runner
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PREFILL_CHUNK


def logits_of(target: Runner, tokens: Sequence[int]) -> Logits:
    """Runs the model on the tokens, and returns a row of logits for each."""
    rows = []
    with closing(KvSequence(target.pool)) as sequence:
        for start in range(0, len(tokens), PREFILL_CHUNK):
            chunk = tokens[start : start + PREFILL_CHUNK]
            scores = target.run(sequence.extend_chain(chunk, scored=len(chunk)))
            rows += [scores.row(row).copy() for row in range(len(chunk))]
    return np.array(rows)


def perplexity(
    logits: Callable[[list[int]], Logits], texts: Iterable[list[int]]
) -> tuple[float, int]:
    """Returns the perplexity over all the texts, and the number of predicted tokens."""
    return perplexity_of((logits(tokens)[:-1], tokens[1:]) for tokens in texts)


def perplexity_of(predictions: Iterable[tuple[Logits, Sequence[int]]]) -> tuple[float, int]:
    """Does the same as `perplexity`, given rows of logits and the tokens that they predict."""
    losses = [
        -token_logprobs(row, token, 0).logprob
        for rows, tokens in predictions
        for row, token in zip(rows, tokens, strict=True)
    ]
    return float(np.exp(np.mean(losses, dtype=np.float64))), len(losses)


def kl_divergence(reference: Logits, logits: Logits) -> NDArray[np.float64]:
    """Returns KL(reference || logits) for each row, in nats."""
    pairs = zip(map(_log_softmax, reference), map(_log_softmax, logits), strict=True)
    return np.array([(np.exp(p) * (p - q)).sum() for p, q in pairs])


def _log_softmax(row: Logits) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - float(row.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def open_with_texts(
    path: str, texts: Sequence[str], max_tokens: int
) -> tuple[Runner, list[list[int]]]:
    """Returns a bundle's target model, and the first `max_tokens` tokens of each text."""
    bundle, backend = open_bundle(path)
    target = open_runner(bundle, bundle.manifest.target, backend)
    length = min(max_tokens, target.model.context_length)
    return target, [bundle.tokenizer.encode(text).ids[:length] for text in texts]
