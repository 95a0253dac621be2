"""The commands of the two servers."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError, extras
from specc.runtime.client import RuntimeClient
from specc.runtime.engines.cpu.library import checked_threads
from specc.runtime.limits import SHUTDOWN_SECONDS
from specc.runtime.options import OPTIONS, SERVER_OPTIONS, Hardware, ServerOptions
from specc.runtime.store.locating import ModelChoice
from specc.runtime.store.recipe import is_source
from specc.tools.cli import flags
from specc.tools.command import flag, note
from specc.tools.serving.choices import DEFAULT_NAME
from specc.tools.serving.triton.repository import write_model

_shared = flags.options(*(name for name in SERVER_OPTIONS if name not in asdict(Hardware())))


@click.command()
@flags.model
@flag("--host", "Listen on this address; 0.0.0.0 lets other machines in.", default="127.0.0.1")
@flag("--port", "Listen on this port; 0 picks one.", type=click.IntRange(0, 65535), default=8000)
@flag("--uds", "Listen on a Unix socket at this path, and on no port.", type=flags.path_type)
@flag(
    "--api-key",
    "Require this key on all routes but the chat page itself, and those of health and load.",
    envvar="SPECC_API_KEY",
    show_envvar=True,
)
@flag(
    "--allow-origin origins",
    "Let web pages from this origin, such as http://localhost:3000, call the server. "
    "You can give several.",
    multiple=True,
    metavar="URL",
)
@flag(
    "--allow-host hosts",
    "Also answer requests for this host name, as behind a proxy. You can give several, or * "
    "for any. Without it, a server on loopback answers only to localhost and its address.",
    multiple=True,
    metavar="NAME",
)
@flag(
    "--access-log/--no-access-log", "Log a line for each request, without its text.", default=True
)
@flag(
    "--shutdown-delay",
    "After SIGTERM, still take requests for this many seconds while /health fails, so that a "
    "router notices in time.",
    type=click.IntRange(0, SHUTDOWN_SECONDS),
    default=0,
)
@flag("--name", "Serve the model under this name, instead of its own.")
@flags.options("tool_format")
@flag("--split-reasoning/--no-split-reasoning", OPTIONS["split_reasoning"].help, default=True)
@flags.hardware
@_shared
def serve(
    model: ModelChoice,
    host: str,
    port: int,
    uds: Path | None,
    api_key: str | None,
    origins: Sequence[str],
    hosts: Sequence[str],
    access_log: bool,
    shutdown_delay: int,
    name: str | None,
    tool_format: str | None,
    split_reasoning: bool,
    hardware: Hardware,
    **settings: Any,
) -> None:
    """Serve MODEL, which is a bundle or any SOURCE, to OpenAI's and Anthropic's clients."""
    with extras.importing("serve"):
        from specc.tools.serving.http import server
        from specc.tools.serving.http.app import create_app
        from specc.tools.serving.http.hosts import allowed_hosts
    if uds and flags.are_given("host", "port"):
        raise SpeccError("--uds opens no port; leave out --host and --port")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise SpeccError("an API key takes one or more visible ASCII characters")
    origins = [origin.removesuffix("/").lower() for origin in origins]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin) for origin in origins):
        raise SpeccError("an origin is a scheme and a host, such as http://localhost:3000, or *")
    options = ServerOptions(**asdict(hardware), **settings)
    defaults = {"tool_format": tool_format, "split_reasoning": split_reasoning}
    with ExitStack() as held:
        listener = held.enter_context(server.listen_at(uds) if uds else server.listen(host, port))
        hosts = allowed_hosts(hosts, *(() if uds else (host, listener.getsockname()[0])))
        runtime = RuntimeClient.open(model.locate(hardware, note), options, note, defaults)
        held.callback(runtime.close)
        names = [name or runtime.name, DEFAULT_NAME]
        names += [str(model.name)] if is_source(model.name) else []
        app = create_app(runtime, names, api_key, origins, hosts, access_log, shutdown_delay)
        if uds:
            note(f"Serving {names[0]} at {uds}")
        else:
            url = server.url_of(listener)
            note(f"Serving {names[0]} at {url}/v1 and a chat page at {url}/")
        server.run(app, listener)


@click.command()
@flags.model
@flags.output("Add the model to the Triton model repository in this folder.", required=True)
@flag("--name", "Serve the model under this name.", default=DEFAULT_NAME)
@flags.options("threads", "memory_budget")
@flags.device("Run on this device, instead of on every GPU that the bundle can use.")
@_shared
def triton(model: ModelChoice, output: Path, name: str, **settings: Any) -> None:
    """Write MODEL as a Triton model. Its tensors are those of Triton's vLLM backend."""
    options = ServerOptions(**settings)
    checked_threads(options.threads)
    bundle = model.locate(replace(options.hardware, threads=None), note)
    written = write_model(bundle, output, name, options)
    note(f"Wrote {written}; serve it with tritonserver --model-repository {output}")
