"""What every command is made with, whether `specc` or `python -m` starts it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import click
from click.decorators import FC

note = partial(click.echo, err=True)  # progress and statistics stay out of the results
positive = click.IntRange(min=1)


def flag(names: str, sentence: str, **settings: Any) -> Callable[[FC], FC]:
    """No flag goes without help, and its help shows its default."""
    if settings.get("type") is int or isinstance(settings.get("type"), click.IntRange):
        settings["metavar"] = "N"
    return click.option(*names.split(), help=sentence, **{"show_default": True, **settings})


per_task = partial(flag, "--per-task", "Use this many prompts of each category.", type=positive)
max_tokens = partial(flag, "--max-tokens", "Generate at most this many tokens.", type=positive)
