"""The `specc` command, which gathers the others."""

import click

from specc.tools.cli.caching import cache
from specc.tools.cli.chatting import chat
from specc.tools.cli.compiling import build_plugins, compile_command, export, tune
from specc.tools.cli.generating import generate
from specc.tools.cli.measuring import bench, check, inspect
from specc.tools.cli.serving import serve, triton

_MAKING = [export, compile_command, tune, build_plugins, cache]
_RUNNING = [chat, generate, inspect, bench, check, serve, triton]


@click.group(commands=_MAKING + _RUNNING, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="specc")
def cli() -> None:
    """Make a language model generate faster, without changing its output."""
