"""The flags that several commands take, and their helpers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.distributed import launch
from specc.runtime.engines.loading import open_bundle
from specc.runtime.options import CacheOptions, Hardware, Options
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.formats import CALL_FORMATS
from specc.tools.command import flag, note

path_type = click.Path(path_type=Path)
output = partial(flag, "-o --output", type=path_type)
as_json = flag("--json as_json", "Print JSON instead of text.", is_flag=True)
raw = flag("--raw", "Send each prompt as it is, without the chat template.", is_flag=True)
prompts = partial(
    flag, "--prompts", "Read prompts from this file: JSON, CSV, or one per line.", type=path_type
)
threads = flag("--threads", "Use this many CPU threads, instead of one per core.", type=int)
device = partial(flag, "--device", metavar="cpu|cuda:N")
memory_budget = partial(flag, "--memory-budget", metavar="SIZE")
streaming = memory_budget("Stay within this much memory, such as 1GB, by streaming the layers.")
cache_tokens = flag(
    "--cache-tokens",
    "Size the KV cache for this many tokens, instead of one context or most of a GPU.",
    type=int,
)
prefix_sharing = flag(
    "--prefix-sharing/--no-prefix-sharing",
    "Reuse the KV cache of earlier requests that start with the same tokens, and draft from them.",
    default=True,
)
generation_config = partial(
    flag,
    "--generation-config/--no-generation-config",
    "Take the sampling defaults from the checkpoint's generation_config.json.",
)
tool_format = flag(
    "--tool-format",
    "Read tool calls in this format, instead of the one that the chat template uses.",
    type=click.Choice(CALL_FORMATS),
)
split_reasoning = flag(
    "--split-reasoning", "Keep the model's thinking apart from every answer's text.", is_flag=True
)
system = flag("--system", "Begin the chat with this system prompt.", metavar="TEXT")
reasoning_effort = flag(
    "--reasoning-effort", "Tell the chat template how much to think, such as none or high."
)
revision = flag(
    "--revision", "Take the model at this branch, tag or commit of the hub.", metavar="REV"
)
TREE_HELP = "Shape the token tree: auto, off, or the children per node at each depth, as in 2,2,1."
VERIFY_HELP = "Choose how sampled drafts are accepted. Each way keeps the model's distribution."
_SAMPLING_HELP = {
    "temperature": "Sample at this temperature; 0 always takes the likeliest token.",
    "top_k": "Sample among this many of the likeliest tokens; 0 means all of them.",
    "top_p": "Sample among the likeliest tokens whose probabilities add up to this.",
    "min_p": "Leave out tokens whose probability is under this share of the likeliest one's.",
    "repetition_penalty": "Penalise tokens in the prompt or the answer by this factor; 1 is off.",
    "presence_penalty": "Subtract this from the logit of each token that is in the answer.",
    "frequency_penalty": "Subtract this from a token's logit for each time it is in the answer.",
}


def model(command: Callable[..., None]) -> Callable[..., None]:
    """The command locates it only once its other input is checked, since that can take minutes."""

    @click.argument("name_", metavar="MODEL")
    @flag(
        "--draft",
        "Compile a SOURCE with this draft model or head, instead of specc's choice.",
        multiple=True,
        metavar="SOURCE",
    )
    @flag("--no-draft", "Compile a SOURCE without any draft model or head.", is_flag=True)
    @revision
    @flag("--weights", "Compile a SOURCE with weights of this type, such as int4.", metavar="TYPE")
    @wraps(command)
    def run(name_: str, **rest: Any) -> None:
        settings = {field.name: rest.pop(field.name) for field in fields(ModelChoice)[1:]}
        command(model=ModelChoice(name_, **settings), **rest)

    return run


def sampling(command: Callable[..., None]) -> Callable[..., None]:
    flagged = flag("--seed", "Seed the sampling, so that a run repeats.", type=int)(command)
    for name, text in reversed(_SAMPLING_HELP.items()):
        flagged = flag(f"--{name.replace('_', '-')}", text, default=getattr(Options, name))(flagged)
    return flagged


def with_defaults(options: Options, defaults: Mapping[str, Any]) -> Options:
    """The checkpoint's defaults take the place of the flags that were left out."""
    source_of = click.get_current_context().get_parameter_source
    left_out = (name for name in defaults if source_of(name) is ParameterSource.DEFAULT)
    return replace(options, **{name: defaults[name] for name in left_out})


def hardware(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, only rank 0 goes on to the command, and so to its files and ports."""

    @wraps(command)
    def run(model: ModelChoice, **rest: Any) -> None:
        hardware = Hardware(*(rest.pop(field.name) for field in fields(Hardware)))
        if launch.under_torchrun():
            launch.require_world_size(Manifest.read(model.locate(hardware, note)))
        if launch.rank() > 0 and Manifest.read(model.locate(hardware, note)).world_size > 1:
            open_bundle(model.name, hardware, CacheOptions(rest.get("cache_tokens")))
        command(model=model, hardware=hardware, **rest)

    where = device("Run on this device, instead of the first GPU that the bundle can use.")
    return threads(where(streaming(run)))


def new_file(name: str) -> Path:
    """Checked at once, so that a long run does not end with nowhere to write."""
    path = Path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the file {name}.")
    return path
