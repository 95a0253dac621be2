"""Measure the time of a decode step and the peak memory of BUNDLE, as the context grows."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product

import click

from specc.runtime import Model, Result, load
from specc.runtime.system import peak_memory
from specc.tools.bench.decoding import decode_totals, ratio
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import medians_in_turns
from specc.tools.command import flag, positive
from specc.tools.main import main as run

_TREES = ("off", "1,1,1,1")  # They are fixed, so a step does the same work at every length.
_WORD = " the"  # It is one token in common tokenizers. The table gives the true lengths.
_NEW_TOKENS = 21  # An answer's last trees are cut short, so it needs many steps.
_ROUNDS = 5
_LENGTHS = (800, 2000, 4000, 8000)


@click.command(help=__doc__)
@click.argument("bundle")
@flag(
    "--tokens lengths", "Time contexts this long.", type=positive, multiple=True, default=_LENGTHS
)
def main(bundle: str, lengths: Sequence[int]) -> None:
    model, lengths = load(bundle), sorted(set(lengths))
    # Each prompt continues the one before, so the cache holds them all and each is read once.
    tokens, peaks = {}, {}
    for length, tree in product(lengths, _TREES):
        tokens[length] = _answer(model, length, tree).stats.prompt_tokens
        peaks[length] = peak_memory()
    timers = {case: partial(_seconds, model, *case) for case in product(lengths, _TREES)}
    seconds = medians_in_turns(timers, _ROUNDS)

    figures = {
        tokens[length]: [*(seconds[length, t] * 1e3 for t in _TREES), peaks[length] / 1e6]
        for length in lengths
    }
    rows = [["tokens", *(f"{tree}, ms" for tree in _TREES), "peak MB"]]
    rows += [[f"{length:,}", *(f"{x:,.1f}" for x in row)] for length, row in figures.items()]
    for (start, before), (end, after) in pairwise(figures.items()):
        slopes = (1000 * (b - a) / (end - start) for a, b in zip(before, after, strict=True))
        rows.append([f"each 1,000, up to {end:,}", *(f"{slope:+,.1f}" for slope in slopes)])
    click.echo(format_table(rows, labels=1))


def _answer(model: Model, length: int, tree: str) -> Result:
    return model.generate(_WORD * length, raw=True, tree=tree, max_tokens=_NEW_TOKENS)


def _seconds(model: Model, length: int, tree: str) -> float:
    _, steps, seconds = decode_totals([_answer(model, length, tree)])
    return ratio(seconds, steps)


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
