"""Print the perplexity of each of BUNDLES on the PROMPTS of the category TASK, as plain text.

Each later bundle also gets its KL divergence from the first, if they have the same tokenizer.
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np

from specc.runtime.engines.scores import Logits
from specc.runtime.execution.runner import Runner
from specc.tools.bench.perplexity import kl_divergence, logits_of, open_with_texts, perplexity
from specc.tools.command import flag
from specc.tools.main import main as run
from specc.tools.prompts.files import read_prompts


class _Reference:
    """Keeps the first bundle's logits on disk, since they take gigabytes."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[tuple[int, ...], Path] = {}

    def keep(self, target: Runner, tokens: list[int]) -> Logits:
        logits = logits_of(target, tokens)
        file = self._files.setdefault(tuple(tokens), self._folder / f"{len(self._files)}.npy")
        np.save(file, logits)
        return logits

    def score(self, target: Runner, texts: list[list[int]]) -> tuple[float, int, float | None]:
        """Returns what `perplexity` does, and the mean KL if every row has a reference."""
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
        target, openings = open_with_texts(first, texts, max_tokens)
        value, count = perplexity(
            partial(reference.keep if others else logits_of, target), openings
        )
        del target  # This frees its memory for the next bundle.
        click.echo(f"{first}: {value:.4f} over {count:,} tokens")
        for bundle in others:
            value, count, divergence = reference.score(*open_with_texts(bundle, texts, max_tokens))
            ending = "" if divergence is None else f", KL {divergence:.5f}"
            click.echo(f"{bundle}: {value:.4f} over {count:,} tokens{ending}")


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
