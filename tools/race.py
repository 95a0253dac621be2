"""Time BUNDLES of one target model against each other, taking turns on PROMPTS."""

from collections.abc import Sequence
from pathlib import Path

import click

from specc.runtime import Result, load
from specc.tools.bench.decoding import decode_totals, ratio, same_tokens, sample_tasks
from specc.tools.bench.report import SAME_OUTPUT, format_table
from specc.tools.bench.timing import rotations
from specc.tools.command import max_tokens, per_task
from specc.tools.main import main as run
from specc.tools.prompts.files import read_prompts


@click.command(help=__doc__)
@click.argument("prompts", type=click.Path(exists=True, path_type=Path))
@click.argument("bundles", nargs=-1, required=True)
@per_task(type=int)
@max_tokens(default=96)
def main(prompts: Path, bundles: Sequence[str], per_task: int | None, max_tokens: int) -> None:
    models = {bundle: load(bundle) for bundle in bundles}
    results: dict[str, list[Result]] = {bundle: [] for bundle in models}
    lines = sample_tasks(read_prompts(prompts), per_task)
    for line, order in zip(lines, rotations(models), strict=False):
        for bundle in order:
            results[bundle].append(models[bundle].generate(line.prompt, max_tokens=max_tokens))

    first = results[bundles[0]]
    first_tokens, _, first_seconds = decode_totals(first)
    rows = [["bundle", "tokens/step", "tokens/s", "against the first", "same output"]]
    for bundle, own in results.items():
        tokens, steps, seconds = decode_totals(own)
        speedup = ratio(tokens * first_seconds, first_tokens * seconds)
        figures = f"{ratio(tokens, steps):.2f} {ratio(tokens, seconds):.1f} {speedup:.2f}x"
        rows.append([bundle, *figures.split(), SAME_OUTPUT[same_tokens(own, first)]])
    click.echo(format_table(rows, labels=1))


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
