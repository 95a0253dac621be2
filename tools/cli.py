"""The commands and their flags. The work is done elsewhere."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from specc.runtime import Result, SpeccError, load
from specc.runtime.bundle import Bundle
from specc.runtime.options import DEFAULT_MAX_TOKENS, Options
from specc.tools import bench as benchmark
from specc.tools.bench_report import format_report
from specc.tools.check import check_bundle
from specc.tools.describe import describe, format_description
from specc.tools.prompt_files import BUILT_IN_PROMPTS, PromptLine, read_prompts, start_all

_note = partial(click.echo, err=True)
_path = click.Path(path_type=Path)
_positive = click.IntRange(min=1)

_bundle = click.argument("bundle", type=_path)
_threads = click.option("--threads", type=int, help="[default: every core that specc may use]")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
_raw = click.option("--raw", is_flag=True, help="Skip the chat template.")
_prompts = partial(click.option, "--prompts", type=_path, help="JSON Lines, or a prompt a line.")
_max_tokens = partial(click.option, "--max-tokens", type=_positive, help="New tokens, at most.")
_tree = click.option("--tree", default="auto", help="auto, off, or each depth's children: 2,2,1.")


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="specc")
def cli() -> None:
    """Makes a language model generate faster, without changing its output."""


@contextmanager
def _compile_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SpeccError(
            f"this command needs {error.name}; install specc with its [compile] extra"
        ) from error


@cli.command()
@click.argument("source")
@click.option("-o", "--output", type=_path, default="model.onnx", help="The file to write.")
def export(source: str, output: Path) -> None:
    """Export a hub model or a checkpoint folder to ONNX, with a tree mask."""
    with _compile_extra():
        from specc.compiler.export import export as export_source
    export_source(source, output)
    _note(f"Wrote {output} and {output}.data")


@cli.command("compile")
@click.argument("source")
@click.option("--draft", "drafts", multiple=True, metavar="SOURCE", help="The draft model.")
@click.option("-o", "--output", type=_path, default="bundle", help="The folder to write.")
@click.option("--backend", type=click.Choice(["onnxruntime"]), default="onnxruntime")
@click.option("--weights", default="int8", metavar="int8|fp32", help="The target's weights.")
@click.option("--draft-weights", default="int8", metavar="int8|fp32", help="The drafter's weights.")
@click.option("--tokenizer", metavar="SOURCE", help="[default: the target's own]")
def compile_command(
    source: str,
    drafts: tuple[str, ...],
    output: Path,
    backend: str,
    weights: str,
    draft_weights: str,
    tokenizer: str | None,
) -> None:
    """Compile a hub model, a checkpoint folder or an exported .onnx file into a bundle."""
    with _compile_extra():
        from specc.compiler.compile import compile_bundle
    compile_bundle(
        source,
        output,
        drafts=drafts,
        weights=weights,
        draft_weights=draft_weights,
        tokenizer=tokenizer,
        announce=_note,
    )
    _note(f"Wrote {output}, for the {backend} back end")


@cli.command()
@_bundle
@click.argument("prompt", required=False)
@_prompts()
@_raw
@_max_tokens(default=DEFAULT_MAX_TOKENS)
@_tree
@_threads
@_json
def generate(
    bundle: Path,
    prompt: str | None,
    prompts: Path | None,
    raw: bool,
    max_tokens: int,
    tree: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Answer PROMPT, each prompt in a file, or standard input."""
    options = Options(max_tokens=max_tokens, tree=tree, raw=raw)
    lines = _given_prompts(prompt, prompts)
    for stream in start_all(load(bundle, threads=threads), lines, options):
        if as_json:
            click.echo(json.dumps(asdict(stream.result())))
            continue
        for piece in stream:
            print(piece, end="", flush=True)
        print(flush=True)
        _note(_summary(stream.result()))


def _given_prompts(prompt: str | None, file: Path | None) -> list[PromptLine]:
    if file is not None and prompt is None:
        return read_prompts(file)
    if file is not None or (prompt is None and sys.stdin.isatty()):
        raise SpeccError("give either a prompt or --prompts FILE")
    return [PromptLine(sys.stdin.read().removeprefix("\ufeff") if prompt is None else prompt)]


def _summary(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.new_tokens} tokens ({result.finish_reason})"]
    tokens, steps, seconds = benchmark.decode_totals([result])
    if steps:
        parts += [f"{tokens / seconds:.1f} tokens/s", f"{tokens / steps:.2f} tokens a step"]
    return f"[{', '.join(parts)}, first token after {stats.prefill_seconds:.2f} s]"


@cli.command()
@_bundle
@_json
def inspect(bundle: Path, as_json: bool) -> None:
    """Verify a bundle's files, and describe its models."""
    description = describe(Bundle(bundle))
    click.echo(json.dumps(description) if as_json else format_description(description))


@cli.command()
@_bundle
@_prompts()
@click.option("--per-task", type=_positive, help="Use this many prompts of each task.")
@_raw
@_max_tokens(default=128)
@_tree
@_threads
@_json
def bench(
    bundle: Path,
    prompts: Path | None,
    per_task: int | None,
    raw: bool,
    max_tokens: int,
    tree: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Time incremental, chain and tree decoding, interleaved."""
    options = Options(max_tokens=max_tokens, tree=tree, raw=raw)
    lines = benchmark.sample_tasks(read_prompts(prompts or BUILT_IN_PROMPTS), per_task)
    report = benchmark.run(bundle, lines, options, threads, announce=_note)
    click.echo(json.dumps(asdict(report)) if as_json else format_report(report))


@cli.command()
@_bundle
@_prompts()
@_raw
@_max_tokens(default=24)
@_threads
def check(
    bundle: Path, prompts: Path | None, raw: bool, max_tokens: int, threads: int | None
) -> None:
    """Fail unless tree decoding equals incremental decoding on this machine."""
    lines = read_prompts(prompts) if prompts else read_prompts(BUILT_IN_PROMPTS)[:3]
    failed = []
    for name, same in check_bundle(bundle, lines, Options(max_tokens=max_tokens, raw=raw), threads):
        click.echo(f"{'same     ' if same else 'DIFFERENT'}  {name}")
        failed += [] if same else [name]
    if failed:
        raise SpeccError(
            f"tree decoding differs from incremental decoding ({failed[0]}); use --tree off on "
            "this machine, and report it"
        )
