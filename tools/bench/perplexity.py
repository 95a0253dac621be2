"""Print the perplexity of each of BUNDLES on the PROMPTS of the category TASK, as plain text."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import click
import numpy as np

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
    logits: Callable[[list[int]], Logits], texts: Iterable[list[int]], first_row: int = 0
) -> tuple[float, int]:
    """The perplexity, and how many tokens were predicted. Rows before `first_row` are context."""
    losses = [
        -token_logprobs(row, token, 0).logprob
        for tokens in texts
        for row, token in zip(logits(tokens)[first_row:-1], tokens[first_row + 1 :], strict=True)
    ]
    return float(np.exp(np.mean(losses, dtype=np.float64))), len(losses)


def bundle_perplexity(path: str, texts: Sequence[str], max_tokens: int) -> tuple[float, int]:
    bundle, backend = open_bundle(path)
    target = open_runner(bundle, bundle.manifest.target, backend)
    length = min(max_tokens, target.model.context_length)
    openings = (bundle.tokenizer.encode(text).ids[:length] for text in texts)
    return perplexity(partial(logits_of, target), openings)


@click.command(help=__doc__)
@click.argument("prompts", type=click.Path(exists=True, path_type=Path))
@click.argument("task")
@click.argument("bundles", nargs=-1, required=True)
@flag("--max-tokens", "Score this many tokens from the start of each prompt.", default=256)
def main(prompts: Path, task: str, bundles: Sequence[str], max_tokens: int) -> None:
    chosen = [line.prompt for line in read_prompts(prompts) if line.task == task]
    if not (texts := [prompt for prompt in chosen if isinstance(prompt, str)]):
        raise click.UsageError(f"{prompts} has no text in the task {task}")
    for bundle in bundles:
        value, tokens = bundle_perplexity(bundle, texts, max_tokens)
        click.echo(f"{bundle}: {value:.4f} over {tokens:,} tokens")
