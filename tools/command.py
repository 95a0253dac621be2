"""Helpers that all commands share, whether `specc` or `python -m` starts them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.decorators import FC

from specc.runtime.options import OPTIONS

note = partial(click.echo, err=True)  # Progress and statistics go to stderr, and results to stdout.
positive = click.IntRange(min=1)


def flag(names: str, sentence: str, **settings: Any) -> Callable[[FC], FC]:
    """Makes a click option that must have a sentence of help, and that shows its default."""
    if settings.get("type") is int or isinstance(settings.get("type"), click.IntRange):
        settings["metavar"] = "N"
    return click.option(*names.split(), help=sentence, **{"show_default": True, **settings})


per_task = partial(flag, "--per-task", "Use this many prompts of each category.", type=positive)
max_tokens = partial(flag, "--max-tokens", OPTIONS["max_tokens"].help, type=positive)
