"""A round's outcomes as a table."""

from collections.abc import Iterable, Sequence
from itertools import compress

from specc.tools.bench.compare.peer import Timing
from specc.tools.bench.compare.turns import Outcome
from specc.tools.bench.decoding import ratio
from specc.tools.bench.report import format_table


def format_outcomes(outcomes: Sequence[Outcome], tasks: Sequence[str]) -> str:
    """`tasks` has each question's. The lead is the first outcome's decoding speed over a row's."""
    names = list(dict.fromkeys(tasks))
    leader = _decoding(outcomes[0].timings)
    rows = [["", "tokens/s", *names, "overall", "lead", "prefill", "peak MB", "perplexity"]]
    for outcome in outcomes:
        timings = outcome.timings
        by_task = [compress(timings, [task == name for task in tasks]) for name in names]
        rates = [f"{_decoding(chosen):.1f}" for chosen in (*by_task, timings)]
        rows.append(
            [
                *(outcome.peer, outcome.setting, *rates),
                f"{ratio(leader, _decoding(timings)):.2f}x",
                f"{_prefill(timings):.1f}",
                f"{outcome.peak_memory_bytes / 1e6:,.0f}",
                "-" if outcome.perplexity is None else f"{outcome.perplexity:.3f}",
            ]
        )
    return format_table(rows, labels=2)


def _decoding(timings: Iterable[Timing]) -> float:
    _, _, tokens, seconds = _totals(timings)
    return ratio(tokens, seconds)


def _prefill(timings: Iterable[Timing]) -> float:
    tokens, seconds, _, _ = _totals(timings)
    return ratio(tokens, seconds)


def _totals(timings: Iterable[Timing]) -> Timing:
    return Timing._make(map(sum, zip(*timings, strict=True)))
