"""The commands that examine a bundle."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError, extras
from specc.runtime.bundle.files import Bundle
from specc.runtime.engines.loading import open_bundle
from specc.runtime.execution.runner import open_runners
from specc.runtime.options import OPTIONS, VERIFIERS, Hardware, Options
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.generation_config import checkpoint_defaults
from specc.tools.bench import concurrency, decoding
from specc.tools.bench.report import format_report
from specc.tools.cli import flags
from specc.tools.command import flag, max_tokens, note, per_task
from specc.tools.inspect.agreement import measure_agreement
from specc.tools.inspect.check import check_bundle
from specc.tools.inspect.describe import describe, format_description
from specc.tools.prompts.files import built_in_prompts, read_prompts


@click.command()
@flags.model
@flags.as_json
def inspect(model: ModelChoice, as_json: bool) -> None:
    """Verify MODEL's checksums, and describe its models."""
    description = describe(Bundle.take(model.locate(Hardware(), note)))
    click.echo(json.dumps(description) if as_json else format_description(description))


def _levels(text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*", text):
        raise ValueError("give numbers of clients, such as 1,4,16.")
    return [int(level) for level in text.split(",")]


@click.command()
@flags.model
@flags.prompts()
@per_task()
@flags.options("raw")
@max_tokens(default=128)
@flags.options("generation_config", default=False)
@flags.sampling
@flag("--tree trees", f"{OPTIONS['tree'].help} Repeat it to compare shapes.", multiple=True)
@flag(
    "--verify verifiers",
    f"{OPTIONS['verify'].help} Repeat it to compare them.",
    type=click.Choice(VERIFIERS),
    multiple=True,
    default=[Options.verify],
)
@flag("--concurrency levels", "Time these numbers of clients at once.", type=_levels, metavar="1,4")
@flags.hardware
@flags.options("cache_tokens")
@flags.as_json
@flag(
    "--plot",
    "Draw speed-up against tree size, as a .png, .svg or .pdf.",
    type=flags.new_file,
    metavar="FILE",
)
def bench(
    model: ModelChoice,
    prompts: Path | None,
    per_task: int | None,
    trees: tuple[str, ...],
    verifiers: tuple[str, ...],
    levels: list[int] | None,
    hardware: Hardware,
    cache_tokens: int | None,
    as_json: bool,
    plot: Path | None,
    generation_config: bool,
    **request: Any,
) -> None:
    """Time MODEL with and without speculation. The default trees are 1,1,1,1 and auto."""
    if levels and plot:
        raise SpeccError("--plot draws one request at a time; leave out --concurrency")
    if cache_tokens is not None and not levels:
        raise SpeccError("--cache-tokens matters only to several clients; add --concurrency")
    if plot:
        with extras.importing("plot"):
            from specc.tools.bench import plot as bench_plot
        bench_plot.check_format(plot)
        trees = trees or bench_plot.TREES
    trees = trees or (concurrency if levels else decoding).DEFAULT_TREES
    modes = decoding.modes_for(Options(**request), trees, verifiers)
    lines = read_prompts(prompts) if prompts else built_in_prompts(many=bool(levels))
    lines = decoding.sample_tasks(lines, per_task)
    bundle = model.locate(hardware, note)
    if generation_config:
        defaults = checkpoint_defaults(bundle)
        modes = {name: flags.with_defaults(mode, defaults) for name, mode in modes.items()}
    if levels:
        figures = concurrency.run(bundle, lines, modes, levels, hardware, cache_tokens, note)
        click.echo(json.dumps(asdict(figures)) if as_json else concurrency.format_report(figures))
        return
    report = decoding.run(bundle, lines, modes, hardware, time_paths=bool(plot), announce=note)
    click.echo(json.dumps(asdict(report)) if as_json else format_report(report))
    if plot:
        bench_plot.draw(report, plot)


@click.command()
@flags.model
@flags.prompts()
@flags.options("raw")
@max_tokens(default=24)
@flags.hardware
def check(model: ModelChoice, prompts: Path | None, hardware: Hardware, **request: Any) -> None:
    """Check that speculation leaves MODEL's output unchanged. It exits with 1 if not.

    It also says how often each drafter guesses right.
    """
    lines = read_prompts(prompts) if prompts else built_in_prompts()[:3]
    options = Options(**request)
    opened, backend = open_bundle(model.locate(hardware, note), hardware)
    runners, failed = open_runners(opened, backend), []
    for name, same in check_bundle(opened, backend, lines, options, runners):
        click.echo(f"{'same     ' if same else 'DIFFERENT'}  {name}")
        failed += [] if same else [name]
    for found in measure_agreement(opened, runners, lines, options):
        click.echo(f"{found.share:<9.0%}  of first guesses are right for {found.drafter}")
        if found.is_near_chance:
            note(
                f"Warning: {found.drafter} is near chance, which is {found.chance:.0%}, so it "
                "will save no time; check that it was made for this target"
            )
    if failed:
        raise SpeccError(
            f"tree decoding differs from incremental decoding ({failed[0]}); use --tree off on "
            "this machine, and report it"
        )
