"""The `specc` command, which gathers the others."""

import click

from specc.tools.cli.compiling import build_plugins, compile_command, export, tune
from specc.tools.cli.generating import generate
from specc.tools.cli.measuring import bench, check, inspect
from specc.tools.cli.serving import serve, triton


@click.group(
    commands=[
        export,
        compile_command,
        tune,
        build_plugins,
        generate,
        inspect,
        bench,
        check,
        serve,
        triton,
    ],
    context_settings={"show_default": True, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="specc")
def cli() -> None:
    """Makes a language model generate faster, without changing its output."""
