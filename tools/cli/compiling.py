"""The commands that make bundles and drafters."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from specc import compiler
from specc.compiler.pairs import drafter_for
from specc.runtime import extras
from specc.runtime.engines.cuda import build
from specc.runtime.limits import MAX_EPOCHS, MAX_TUNED_DRAFTERS
from specc.tools.cli import flags
from specc.tools.command import flag, max_tokens, note, positive
from specc.tools.prompts.files import read_prompts

_types = partial(
    flag,
    metavar="int8|int4|fp32|fp16|bf16|fp8",
    show_default="as stored, but int8 for floats on the CPU",
)


_adapter = flag("--adapter", "Merge this LoRA adapter into SOURCE.", metavar="ADAPTER")


def _backend(names: Sequence[str], sentence: str) -> Callable[[FC], FC]:
    return flag("--backend", sentence, type=click.Choice(names), default=names[0])


@click.command()
@click.argument("source")
@flags.output("Write the graph to this file, and its weights beside it.", default="model.onnx")
@flags.revision
@_adapter
def export(source: str, output: Path, revision: str | None, adapter: str | None) -> None:
    """Export SOURCE to ONNX with a tree mask.

    SOURCE is a Hugging Face model's name, a checkpoint folder, or a .gguf or .onnx file.
    """
    with extras.importing("compile"):
        from specc.compiler.export import export as export_source
    export_source(source, output, note, revision, adapter)
    note(f"Wrote {output} and {output}.data")


@click.command("compile")
@click.argument("source")
@flag(
    "--draft",
    "Add a draft model or a draft head. You can add several.",
    multiple=True,
    metavar="SOURCE",
)
@flag("--no-draft", "Leave out the draft head that a checkpoint brings along.", is_flag=True)
@flag("--no-vision", "Leave out the vision encoder of a model that sees images.", is_flag=True)
@flags.output("Write the bundle to this folder.", default="bundle")
@_backend(compiler.BACKENDS, "Compile for this back end.")
@_types("--weights", "Store the target model's weights in this type.")
@_types("--draft-weights", "Store the draft models' weights in this type.")
@flag(
    "--kv",
    "Store the KV cache in this type. int8 halves it, and rounds more.",
    type=click.Choice(["fp16", "int8"]),
)
@flag(
    "--exact",
    "On a GPU, give the same output for every tree and batch. int8 and int4 always do.",
    is_flag=True,
)
@flag("--draft-vocab", "Let draft models score only this many common tokens.", type=positive)
@flags.device("Build the TensorRT plans for this GPU.", metavar="cuda:N")
@flags.memory_budget("Build TensorRT plans that stream weights to fit this much GPU memory.")
@flag("--stages", "Split the layers into this many pipeline stages.", type=positive, default=1)
@flag("--tensor-parallel", "Shard each stage over this many processes.", type=positive, default=1)
@flag("--tokenizer", "Take the tokenizer from here, instead of from the target.", metavar="SOURCE")
@flags.revision
@_adapter
def compile_command(source: str, output: Path, backend: str, **settings: Any) -> None:
    """Compile a model and its draft models into a bundle.

    SOURCE is the target model: a Hugging Face name, a checkpoint folder, or a .gguf or .onnx file.
    """
    if not (settings["draft"] or settings["no_draft"]) and (drafter := drafter_for(source)):
        note(f"This model may run faster if you add --draft {drafter}")
    compiler.compile(source, output, backend=backend, progress=note, **settings)
    note(f"Wrote {output}, for the {backend} back end")


def _minutes(text: str) -> float:
    if not (minutes := float(text)) > 0:
        raise ValueError("give a number above 0.")
    return minutes


@click.command()
@click.argument("target")
@flag("--draft", "Start from this draft model's or draft head's checkpoint.", metavar="SOURCE")
@flag(
    "--head",
    "Train a draft head of this kind. Without --draft, it starts from random weights.",
    type=click.Choice(["eagle3", "dflash"]),
)
@flags.prompts(required=True)
@flags.output("Write the tuned models to this folder, or resume the run in it.", required=True)
@flag("--count", "Tune this many drafters.", type=click.IntRange(1, MAX_TUNED_DRAFTERS), default=1)
@flag("--epochs", "Train for this many epochs.", type=click.IntRange(1, MAX_EPOCHS), default=2)
@flag("--keep-layers", "Prune the draft model to this many layers first.", type=positive)
@flag("--minutes", "Train less, if need be, to end in about this time.", type=_minutes, metavar="M")
@flag("--seed", "Seed the choice of held-out prompts and the order of training.", default=0)
@flags.options("raw")
@max_tokens(default=128)
@flags.as_json
def tune(
    target: str,
    draft: str | None,
    head: str | None,
    prompts: Path,
    output: Path,
    as_json: bool,
    **given: Any,
) -> None:
    """Train a draft model or head on your own prompts. TARGET is a bundle or any SOURCE."""
    lines = [(line.origin, line.prompt) for line in read_prompts(prompts)]
    with extras.importing("tune"):
        from specc.compiler.tuning import report
        from specc.compiler.tuning import tune as tuning
        from specc.compiler.tuning.heads.tune import tune_head
    settings = tuning.Settings(**given)
    if head:
        found = tune_head(target, head, draft, lines, output, settings, note)
    elif draft:
        found = tuning.tune(target, draft, lines, output, settings, note)
    else:
        raise click.UsageError("Give --draft to tune a draft model, or --head to train a head.")
    pruned = given["keep_layers"] is not None
    click.echo(json.dumps(asdict(found)) if as_json else report.format_report(found, pruned))


@click.command()
@_backend(["tensorrt", "torch"], "Build the library that this back end needs.")
def build_plugins(backend: str) -> None:
    """Build the CUDA library ahead of time, and print its path."""
    click.echo(build.plugin_library() if backend == "tensorrt" else build.kernel_library())
