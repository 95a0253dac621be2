"""The commands that examine a bundle."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.loading import open_bundle
from specc.runtime.options import Hardware, Options
from specc.tools.bench import concurrency as bench_load
from specc.tools.bench import decoding as benchmark
from specc.tools.bench.report import format_report
from specc.tools.cli import flags
from specc.tools.inspect.check import check_bundle
from specc.tools.inspect.describe import describe, format_description
from specc.tools.main import note
from specc.tools.prompts.files import BUILT_IN_PROMPTS, MORE_PROMPTS, read_prompts


@click.command()
@flags.bundle
@flags.as_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Verify a bundle's files, and describe its models."""
    description = describe(Bundle(bundle))
    click.echo(json.dumps(description) if as_json else format_description(description))


def _levels(text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*", text):
        raise ValueError("give numbers of clients, such as 1,4,16.")
    return [int(level) for level in text.split(",")]


@click.command()
@flags.bundle
@flags.prompts()
@click.option("--per-task", type=flags.positive, help="Use this many prompts of each task.")
@flags.raw
@flags.max_tokens(default=128)
@flags.sampling
@flags.tree("trees", multiple=True, show_default="1,1,1,1 and auto; with --plot, a range of sizes")
@flags.verify("verifiers", multiple=True, default=[Options.verify])
@click.option(
    "--concurrency", type=_levels, metavar="1,4,16", help="Time this many clients at once instead."
)
@flags.hardware
@flags.cache_tokens
@flags.as_json
@click.option(
    "--plot",
    type=flags.new_file,
    metavar="FILE",
    help="Draw speed-up against tree size: .png, .svg or .pdf.",
)
def bench(
    bundle: Path,
    prompts: Path | None,
    per_task: int | None,
    trees: tuple[str, ...],
    verifiers: tuple[str, ...],
    concurrency: list[int] | None,
    hardware: Hardware,
    cache_tokens: int | None,
    as_json: bool,
    plot: Path | None,
    **request: Any,
) -> None:
    """Time incremental, chain and tree decoding, interleaved. --tree and --verify repeat."""
    if concurrency:
        if plot:
            raise SpeccError("--plot draws one request at a time; leave out --concurrency")
        modes = benchmark.modes_for(
            Options(**request), trees or bench_load.DEFAULT_TREES, verifiers
        )
        files = [prompts] if prompts else [BUILT_IN_PROMPTS, MORE_PROMPTS]
        lines = benchmark.sample_tasks([x for file in files for x in read_prompts(file)], per_task)
        figures = bench_load.run(
            bundle, lines, modes, concurrency, hardware, cache_tokens, announce=note
        )
        click.echo(json.dumps(asdict(figures)) if as_json else bench_load.format_report(figures))
        return
    if cache_tokens is not None:
        raise SpeccError("--cache-tokens matters only to several clients; add --concurrency")
    if plot:
        with flags.extra("plot"):
            from specc.tools.bench import plot as bench_plot
        bench_plot.check_format(plot)
        trees = trees or bench_plot.TREES
    modes = benchmark.modes_for(Options(**request), trees or benchmark.DEFAULT_TREES, verifiers)
    lines = benchmark.sample_tasks(read_prompts(prompts or BUILT_IN_PROMPTS), per_task)
    report = benchmark.run(bundle, lines, modes, hardware, time_paths=bool(plot), announce=note)
    click.echo(json.dumps(asdict(report)) if as_json else format_report(report))
    if plot:
        bench_plot.draw(report, plot)


@click.command()
@flags.bundle
@flags.prompts()
@flags.raw
@flags.max_tokens(default=24)
@flags.hardware
def check(
    bundle: Path,
    prompts: Path | None,
    raw: bool,
    max_tokens: int,
    hardware: Hardware,
) -> None:
    """Fail unless tree decoding equals incremental decoding on this machine."""
    lines = read_prompts(prompts) if prompts else read_prompts(BUILT_IN_PROMPTS)[:3]
    failed = []
    options = Options(max_tokens=max_tokens, raw=raw)
    for name, same in check_bundle(*open_bundle(bundle, hardware), lines, options):
        click.echo(f"{'same     ' if same else 'DIFFERENT'}  {name}")
        failed += [] if same else [name]
    if failed:
        raise SpeccError(
            f"tree decoding differs from incremental decoding ({failed[0]}); use --tree off on "
            "this machine, and report it"
        )
