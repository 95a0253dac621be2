"""Formats the report of `specc bench`, and the tables of all benchmarks."""

from collections.abc import Sequence

from specc.tools.bench.decoding import Report, ratio
from specc.tools.bench.roofline import Roofline

SAME_OUTPUT = {True: "yes", False: "NO", None: "-"}


def format_report(report: Report) -> str:
    sections = [
        f"{report.hardware}, {report.prompts} prompts",
        _speeds(report),
        _step_times(report),
        _roofline(report.roofline),
        f"loaded in {report.load_seconds:.2f} s; {_memory(report)}",
    ]
    return "\n\n".join(sections)


def _memory(report: Report) -> str:
    if report.streamed_bytes:
        return (
            f"peak memory {report.peak_memory_bytes / 1e6:,.0f} MB; a pass streams "
            f"{report.streamed_bytes / 1e6:,.0f} MB of weights, and reads "
            f"{report.disk_bytes_per_pass / 1e6:,.0f} MB from the disk"
        )
    parts = f"weights {report.weight_bytes / 1e6:,.0f}, cache {report.peak_kv_bytes / 1e6:,.0f}"
    if report.instruction_set is None:  # They may lie on a GPU, outside the process's memory.
        return f"MB in use: {parts}"
    rest = report.peak_memory_bytes - report.weight_bytes - report.peak_kv_bytes
    return (
        f"peak memory {report.peak_memory_bytes / 1e6:,.0f} MB: {parts}, the rest {rest / 1e6:,.0f}"
    )


def _speeds(report: Report) -> str:
    header = "task|tree|tokens/s|tokens/step|nodes|speed-up|first token|with prefill|same output"
    rows = [
        [
            task,
            mode,
            f"{figures.tokens_per_second:.1f}",
            f"{figures.tokens_per_step:.2f}",
            f"{figures.nodes_per_step:.1f}",
            f"{figures.speedup:.2f}x",
            f"{figures.first_token_seconds:.2f} s",
            f"{figures.speedup_with_prefill:.2f}x",
            SAME_OUTPUT[figures.same_output],
        ]
        for task, modes in [*report.tasks.items(), ("overall", report.overall)]
        for mode, figures in modes.items()
    ]
    return format_table([header.split("|"), *rows], labels=2)


def _step_times(report: Report) -> str:
    with_masks = any(step.masks for step in report.step_seconds.values())
    rows = [["a step", "target", "drafter", "python", *(["of that, masks"] if with_masks else [])]]
    for mode, step in report.step_seconds.items():
        parts = [step.target, step.drafter, step.python]
        shown = [*parts, step.masks] if with_masks else parts
        rows.append([mode, *(f"{s * 1e3:.1f} ms ({ratio(s, sum(parts)):.1%})" for s in shown)])
    return format_table(rows, labels=1)


def _roofline(roofline: Roofline) -> str:
    seconds = roofline.pass_seconds
    rows = [
        ["rows in a target pass", *map(str, seconds)],
        ["ms", *(f"{s * 1e3:.1f}" for s in seconds.values())],
        ["against one row", *(f"{s / seconds[1]:.2f}" for s in seconds.values())],
    ]
    lines = [format_table(rows, labels=1)]
    if roofline.memory_bytes_per_second:
        lines.append(
            f"one row reads the weights at {roofline.one_row_share_of_bandwidth:.0%} of the "
            f"memory's {roofline.memory_bytes_per_second / 1e9:.1f} GB/s"
        )
    if roofline.peak_products_per_second and roofline.sixteen_row_share_of_peak:
        lines.append(
            f"16 rows multiply at {roofline.sixteen_row_share_of_peak:.0%} of the processor's "
            f"{roofline.peak_products_per_second / 1e9:.0f} billion int8 products a second"
        )
    return "\n".join(lines)


def format_table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """Aligns the first `labels` columns on the left, and the figures on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < labels else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    )
