"""Formats each round as a table, and all rounds of a bit width as a row for the docs."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from specc.tools.bench.decoding import ratio
from specc.tools.bench.report import format_table
from specc.tools.bench.roofline import Roofline
from specc.tools.compare import with_llama_cpp, with_specc
from specc.tools.compare.peer import PLAIN, Timing
from specc.tools.compare.quality import Quality
from specc.tools.compare.turns import Outcome

PROCESSORS_HEADER = (
    "| processor | instruction set | bits | lead over the best peer | that peer "
    "| over plain llama.cpp | over `off` | the same with prefill "
    "| one row's share of the bandwidth | cost of 16 rows |\n"
    "|---|---|---|---|---|---|---|---|---|---|"
)


class _Lead(NamedTuple):
    factor: float
    over: Outcome


def format_outcomes(outcomes: Sequence[Outcome], tasks: Sequence[str]) -> str:
    """Tabulates a round. `tasks` has each question's task. Leads are the first outcome's."""
    names = list(dict.fromkeys(tasks))
    leader = _decoding(outcomes[0].timings)
    rows = [
        ["", "", "tokens/s", *names, "overall", "lead", "prefill", "peak MB", "perplexity", "KL"]
    ]
    for outcome in outcomes:
        timings = outcome.timings
        by_task = [compress(timings, [task == name for task in tasks]) for name in names]
        rates = [f"{_decoding(chosen):.1f}" for chosen in (*by_task, timings)]
        rows.append(
            [
                *(outcome.peer, outcome.weights, outcome.setting, *rates),
                f"{ratio(leader, _decoding(timings)):.2f}x",
                f"{_prefill(timings):.1f}",
                f"{outcome.peak_memory_bytes / 1e6:,.0f}",
                *_quality_cells(outcome.quality),
            ]
        )
    return format_table(rows, labels=3)


def format_processor_row(
    labels: Sequence[str], rounds: Sequence[Sequence[Outcome]], roofline: Roofline
) -> str:
    """Sums up rounds that each start with `auto`. Leads are within a round, as a machine drifts."""
    leads = [
        _Lead(ratio(_decoding(auto.timings), _decoding(other.timings)), other)
        for auto, *others in rounds
        for other in others
    ]
    leads = sorted((lead for lead in leads if lead.factor), key=lambda lead: lead.factor)
    off = [lead for lead in leads if lead.over.peer == with_specc.NAME]
    peers = [lead for lead in leads if lead.over.peer != with_specc.NAME]
    llama_cpp = [lead for lead in peers if lead.over.peer == with_llama_cpp.LLAMA_CPP.name]
    plain = [lead for lead in llama_cpp if lead.over.setting == PLAIN]
    best = peers[0].over if peers else None
    share = roofline.one_row_share_of_bandwidth
    cells = [
        *labels,
        _least(peers),
        f"{best.peer}, {best.weights}, {best.setting}" if best else "-",
        _least(plain),
        _least(off),
        f"{_overall(rounds[0][0].timings) / _overall(off[0].over.timings):.2f}" if off else "-",
        f"{share:.0%}" if share else "-",
        f"{roofline.pass_seconds[16] / roofline.pass_seconds[1]:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def _least(leads: Sequence[_Lead]) -> str:
    return f"{leads[0].factor:.2f}" if leads else "-"


def _quality_cells(quality: Quality | None) -> list[str]:
    if quality is None:
        return ["-", "-"]
    divergence = "-" if quality.divergence is None else f"{quality.divergence:.5f}"
    return [f"{quality.perplexity:.3f}", divergence]


def _decoding(timings: Iterable[Timing]) -> float:
    _, _, tokens, seconds = _totals(timings)
    return ratio(tokens, seconds)


def _overall(timings: Sequence[Timing]) -> float:
    _, prefill, tokens, decoding = _totals(timings)
    return ratio(tokens + len(timings), prefill + decoding)


def _prefill(timings: Iterable[Timing]) -> float:
    tokens, seconds, _, _ = _totals(timings)
    return ratio(tokens, seconds)


def _totals(timings: Iterable[Timing]) -> Timing:
    return Timing._make(map(sum, zip(*timings, strict=True)))
