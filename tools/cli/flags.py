"""The flags that several commands take, and their helpers."""

import os
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from click.decorators import FC

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.distributed import launch
from specc.runtime.engines.loading import open_bundle
from specc.runtime.options import (
    OPTIONS,
    SERVER_OPTIONS,
    VERIFIERS,
    CacheOptions,
    Hardware,
    Options,
)
from specc.runtime.store.locating import ModelChoice
from specc.runtime.text.parsing.formats import CALL_FORMATS
from specc.tools.command import flag, note, positive
from specc.tools.prompts.files import read_text

path_type = click.Path(path_type=Path)
output = partial(flag, "-o --output", type=path_type)
as_json = flag("--json as_json", "Print JSON instead of text.", is_flag=True)
prompts = partial(
    flag, "--prompts", "Read prompts from this file: JSON, CSV, or one per line.", type=path_type
)
device = partial(flag, "--device", metavar="cpu|cuda:N")
memory_budget = partial(flag, "--memory-budget", metavar="SIZE")
system = flag("--system", "Begin the chat with this system prompt.", metavar="TEXT")
images = partial(flag, "--image images", type=path_type, multiple=True, metavar="FILE")
revision = flag(
    "--revision", "Take the model at this branch, tag or commit of the hub.", metavar="REV"
)


def _text_of(context: click.Context, parameter: click.Parameter, path: Path | None) -> str | None:
    """Reads an option from a file, and checks it here so that an error can name the file."""
    if path is None:
        return None
    text = read_text(path)
    try:
        Options.of({str(parameter.name): text})
    except SpeccError as error:
        raise SpeccError(f"{path}: {error}") from error
    return text


_TEXT_FILE = {"type": path_type, "callback": _text_of, "metavar": "FILE"}
# click's settings for the flags that need more than their option's type.
_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"type": positive} for name in ("max_tokens", "max_queue")},
    **{name: {"multiple": True} for name in ("stop", "choice")},
    **dict.fromkeys(("json_schema", "grammar", "tools"), _TEXT_FILE),
    "verify": {"type": click.Choice(VERIFIERS)},
    "tool_format": {"type": click.Choice(CALL_FORMATS)},
    "chat_template_kwargs": {"metavar": "JSON"},
    "device": device.keywords,
    **dict.fromkeys(("memory_budget", "prefix_cache_size"), memory_budget.keywords),
    "prefix_cache_dir": {"metavar": "FOLDER"},
}


def options(*names: str, **overrides: Any) -> Callable[[FC], FC]:
    """Adds a flag for each of these options, as runtime/options.py declares it."""

    def add_flags(command: FC) -> FC:
        for name in reversed(names):
            option, word = (OPTIONS | SERVER_OPTIONS)[name], name.replace("_", "-")
            settings: dict[str, Any] = {"type": option.scalar, "is_flag": option.scalar is bool}
            settings |= {} if option.default in (None, ()) else {"default": option.default}
            spelling = f"--{word}/--no-{word}" if option.default is True else f"--{word}"
            add = flag(spelling, option.help, **settings | _SETTINGS.get(name, {}) | overrides)
            command = add(command)
        return command

    return add_flags


sampling = options(
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "seed"),
)


def model(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the MODEL argument and its flags, which the command gets as one `ModelChoice`.

    Locating it can mean minutes of compiling, so a command checks its other input first.
    """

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


def with_defaults(options: Options, defaults: Mapping[str, Any]) -> Options:
    """Applies the checkpoint's defaults to the options whose flags were left out."""
    return replace(options, **{name: v for name, v in defaults.items() if not are_given(name)})


def are_given(*names: str) -> bool:
    """Whether the command line has any of these options, or the command has no flag for one."""
    source_of = click.get_current_context().get_parameter_source
    return any(source_of(name) is not ParameterSource.DEFAULT for name in names)


def hardware(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the hardware flags, which the command gets as one `Hardware`.

    Under torchrun, only rank 0 runs the command, so that only it opens files and ports.
    """

    @wraps(command)
    def run(model: ModelChoice, **rest: Any) -> None:
        hardware = Hardware(*(rest.pop(field.name) for field in fields(Hardware)))
        if launch.under_torchrun():
            launch.require_world_size(Manifest.read(model.locate(hardware, note)))
        if launch.rank() > 0 and Manifest.read(model.locate(hardware, note)).world_size > 1:
            open_bundle(model.name, hardware, CacheOptions(rest.get("cache_tokens")))
        command(model=model, hardware=hardware, **rest)

    return options(*(field.name for field in fields(Hardware)))(run)


def new_file(name: str) -> Path:
    """Checks an output file at once, so that a long run does not end with nowhere to write."""
    path = Path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the file {name}.")
    return path
