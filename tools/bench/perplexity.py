"""Print the perplexity of each of BUNDLES on the PROMPTS of the category TASK, as plain text.

Each later bundle also gets its KL divergence from the first, if they have the same tokenizer.
"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.base import Logits
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import Runner, open_runner
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.limits import PREFILL_CHUNK
from specc.runtime.speculation.sampling import token_logprobs
from specc.tools.command import flag
from specc.tools.prompts.files import read_prompts


def logits_of(target: Runner, tokens: Sequence[int]) -> Logits:
    """A row for each token."""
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
    """The perplexity, and how many tokens were predicted."""
    return perplexity_of((logits(tokens)[:-1], tokens[1:]) for tokens in texts)


def perplexity_of(predictions: Iterable[tuple[Logits, Sequence[int]]]) -> tuple[float, int]:
    """Likewise, from rows of logits and the tokens that they predict."""
    losses = [
        -token_logprobs(row, token, 0).logprob
        for rows, tokens in predictions
        for row, token in zip(rows, tokens, strict=True)
    ]
    return float(np.exp(np.mean(losses, dtype=np.float64))), len(losses)


def kl_divergence(reference: Logits, logits: Logits) -> NDArray[np.float64]:
    """KL(reference || logits) of each row, in nats."""
    pairs = zip(map(_log_softmax, reference), map(_log_softmax, logits), strict=True)
    return np.array([(np.exp(p) * (p - q)).sum() for p, q in pairs])


def _log_softmax(row: Logits) -> NDArray[np.float64]:
    shifted = row.astype(np.float64) - float(row.max())
    return shifted - float(np.log(np.exp(shifted).sum()))


def bundle_perplexity(path: str, texts: Sequence[str], max_tokens: int) -> tuple[float, int]:
    target, openings = _open(path, texts, max_tokens)
    return perplexity(partial(logits_of, target), openings)


def _open(path: str, texts: Sequence[str], max_tokens: int) -> tuple[Runner, list[list[int]]]:
    bundle, backend = open_bundle(path)
    target = open_runner(bundle, bundle.manifest.target, backend)
    length = min(max_tokens, target.model.context_length)
    return target, [bundle.tokenizer.encode(text).ids[:length] for text in texts]


class _Reference:
    """The first bundle's logits. They wait on disk, since they take gigabytes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[int, ...], Path] = {}

    def keep(self, target: Runner, tokens: list[int]) -> Logits:
        logits = logits_of(target, tokens)
        file = self._files.setdefault(tuple(tokens), self._folder / f"{len(self._files)}.npy")
        np.save(file, logits)
        return logits

    def score(self, target: Runner, texts: list[list[int]]) -> tuple[float, int, float | None]:
        """As `perplexity`, and then the mean KL divergence if every row has a reference."""
        divergences: list[float] = []

        def compared(tokens: list[int]) -> Logits:
            logits, file = logits_of(target, tokens), self._files.get(tuple(tokens))
            if file and (reference := np.load(file)).shape == logits.shape:
                divergences.extend(kl_divergence(reference[:-1], logits[:-1]))
            return logits

        value, count = perplexity(compared, texts)
        return value, count, float(np.mean(divergences)) if len(divergences) == count else None


@click.command(help=__doc__)
@click.argument("prompts", type=click.Path(exists=True, path_type=Path))
@click.argument("task")
@click.argument("bundles", nargs=-1, required=True)
@flag("--max-tokens", "Score this many tokens from the start of each prompt.", default=256)
def main(prompts: Path, task: str, bundles: Sequence[str], max_tokens: int) -> None:
    chosen = [line.prompt for line in read_prompts(prompts) if line.task == task]
    if not (texts := [prompt for prompt in chosen if isinstance(prompt, str)]):
        raise click.UsageError(f"{prompts} has no text in the task {task}")
    first, *others = bundles
    with tempfile.TemporaryDirectory() as folder:
        reference = _Reference(Path(folder))
        target, openings = _open(first, texts, max_tokens)
        value, count = perplexity(
            partial(reference.keep if others else logits_of, target), openings
        )
        del target  # to make room
        click.echo(f"{first}: {value:.4f} over {count:,} tokens")
        for bundle in others:
            value, count, divergence = reference.score(*_open(bundle, texts, max_tokens))
            ending = "" if divergence is None else f", KL {divergence:.5f}"
            click.echo(f"{bundle}: {value:.4f} over {count:,} tokens{ending}")
