"""The flags that several commands take, and their helpers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError
from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.distributed import launch
from specc.runtime.engines.loading import open_bundle
from specc.runtime.options import VERIFIERS, CacheOptions, Hardware, Options

path_type = click.Path(path_type=Path)
positive = click.IntRange(min=1)
bundle = click.argument("bundle", type=path_type)
threads = click.option("--threads", type=int, help="[default: every core that specc may use]")
_device = click.option(
    "--device", metavar="cpu|cuda:N", help="[default: a GPU, if the bundle can use one]"
)
memory_budget = click.option(
    "--memory-budget", metavar="SIZE", help="Such as 1GB. Layers that do not fit are streamed."
)
cache_tokens = click.option(
    "--cache-tokens", type=int, help="The KV cache that all requests share. [default: one context]"
)
prefix_sharing = click.option(
    "--prefix-sharing/--no-prefix-sharing", default=True, help="Read a common start only once."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
raw = click.option("--raw", is_flag=True, help="Skip the chat template.")
prompts = partial(click.option, "--prompts", type=path_type, help="JSON Lines, or a prompt a line.")
max_tokens = partial(click.option, "--max-tokens", type=positive, help="New tokens, at most.")
tree = partial(click.option, "--tree", help="auto, off, or each depth's children: 2,2,1.")
verify = partial(
    click.option, "--verify", type=click.Choice(VERIFIERS), help="How sampled tokens are judged."
)
_SAMPLING_HELP = {
    "temperature": "0 is greedy.",
    "top_k": "Sample among this many tokens; 0 is all.",
    "top_p": "Sample among the tokens that hold this much probability.",
    "min_p": "Leave out tokens under this share of the best one's probability.",
    "repetition_penalty": "Divide the logits of tokens in the text by this.",
    "presence_penalty": "Subtract this from the logits of tokens in the answer.",
    "frequency_penalty": "The same, for each time that they occur.",
}


def sampling(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--seed", type=int, help="The same seed, the same sample.")(command)
    for name, help_text in reversed(_SAMPLING_HELP.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, default=getattr(Options, name), help=help_text)(command)
    return command


def hardware(command: Callable[..., None]) -> Callable[..., None]:
    """Under torchrun, only rank 0 goes on to the command, and so to its files and ports."""

    @wraps(command)
    def run(
        bundle: Path,
        threads: int | None,
        device: str | None,
        memory_budget: str | None,
        **rest: Any,
    ) -> None:
        hardware = Hardware(threads, device, memory_budget)
        if launch.under_torchrun():
            launch.require_world_size(Manifest.read(bundle))
        if launch.rank() > 0 and Manifest.read(bundle).world_size > 1:
            open_bundle(bundle, hardware, CacheOptions(rest.get("cache_tokens")))
        command(bundle=bundle, hardware=hardware, **rest)

    return threads(_device(memory_budget(run)))


def new_file(name: str) -> Path:
    """Checked at once, so that a long run does not end with nowhere to write."""
    path = Path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write the file {name}.")
    return path


@contextmanager
def extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SpeccError(
            f"this command needs {error.name}; install specc with its [{name}] extra"
        ) from error
