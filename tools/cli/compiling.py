"""The commands that make bundles and drafters."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from specc.runtime.engines.cuda import build
from specc.runtime.limits import MAX_EPOCHS, MAX_TUNED_DRAFTERS
from specc.tools.cli import flags
from specc.tools.main import note
from specc.tools.prompts.files import read_prompts


@click.command()
@click.argument("source")
@click.option(
    "-o", "--output", type=flags.path_type, default="model.onnx", help="The file to write."
)
def export(source: str, output: Path) -> None:
    """Export a hub model, a checkpoint folder or an .onnx file to ONNX with a tree mask."""
    with flags.extra("compile"):
        from specc.compiler.export import export as export_source
    export_source(source, output, note)
    note(f"Wrote {output} and {output}.data")


@click.command("compile")
@click.argument("source")
@click.option(
    "--draft", "drafts", multiple=True, metavar="SOURCE", help="A draft model; repeatable."
)
@click.option("-o", "--output", type=flags.path_type, default="bundle", help="The folder to write.")
@click.option(
    "--backend", type=click.Choice(["onnxruntime", "tensorrt", "torch"]), default="onnxruntime"
)
@click.option(
    "--weights",
    metavar="int8|int4|fp32|fp16|bf16",
    help="The target's. [default: int8 for onnxruntime, else the checkpoint's own]",
)
@click.option(
    "--draft-weights", metavar="int8|int4|fp32|fp16|bf16", help="The drafters', likewise."
)
@click.option(
    "--draft-vocab",
    type=flags.positive,
    metavar="N",
    help="Drafters propose only the N commonest tokens.",
)
@click.option("--device", metavar="cuda:N", help="The GPU that tensorrt builds its plans for.")
@click.option("--memory-budget", metavar="SIZE", help="The same, for a GPU that is too small.")
@click.option("--stages", type=flags.positive, default=1, help="Cut the layers into a pipeline.")
@click.option(
    "--tensor-parallel", type=flags.positive, default=1, help="Shard each stage's layers."
)
@click.option("--tokenizer", metavar="SOURCE", help="[default: the target's own]")
def compile_command(source: str, output: Path, backend: str, **settings: Any) -> None:
    """Compile a hub model, a checkpoint folder or an .onnx file into a bundle."""
    with flags.extra("compile"):
        from specc.compiler.compile import compile_bundle
    compile_bundle(source, output, backend=backend, announce=note, **settings)
    note(f"Wrote {output}, for the {backend} back end")


def _minutes(text: str) -> float:
    if not (minutes := float(text)) > 0:
        raise ValueError("give a number above 0.")
    return minutes


@click.command()
@click.argument("target")
@click.option("--draft", required=True, metavar="SOURCE", help="The checkpoint to start from.")
@flags.prompts(required=True)
@click.option(
    "-o", "--output", type=flags.path_type, required=True, help="The folder to write, or resume."
)
@click.option(
    "--count", type=click.IntRange(1, MAX_TUNED_DRAFTERS), default=1, help="Drafters to tune."
)
@click.option(
    "--epochs", type=click.IntRange(1, MAX_EPOCHS), default=2, help="Rounds of the samples."
)
@click.option("--keep-layers", type=flags.positive, metavar="N", help="Prune the drafter first.")
@click.option("--minutes", type=_minutes, metavar="M", help="Cut the work short to end in time.")
@click.option("--seed", type=int, default=0, help="For the held-out prompts, and the training.")
@flags.raw
@flags.max_tokens(default=128)
@flags.as_json
def tune(target: str, draft: str, prompts: Path, output: Path, as_json: bool, **given: Any) -> None:
    """Tune drafters to a target, which may be a bundle, on your own prompts."""
    lines = [(line.origin, line.prompt) for line in read_prompts(prompts)]
    with flags.extra("tune"):
        from specc.compiler.tuning import report
        from specc.compiler.tuning import tune as tuning
    found = tuning.tune(target, draft, lines, output, tuning.Settings(**given), note)
    pruned = given["keep_layers"] is not None
    click.echo(json.dumps(asdict(found)) if as_json else report.format_report(found, pruned))


@click.command()
@click.option("--backend", type=click.Choice(["tensorrt", "torch"]), default="tensorrt")
def build_plugins(backend: str) -> None:
    """Compile the CUDA kernels and the TensorRT plugin now, not at first use, and print where."""
    click.echo(build.plugin_library() if backend == "tensorrt" else build.kernel_library())
