"""The commands of the two servers."""

import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from specc.runtime import SpeccError, extras
from specc.runtime.engines.cpu.library import checked_threads
from specc.runtime.engines.memory import parse_budget
from specc.runtime.limits import DEFAULT_MAX_QUEUE
from specc.runtime.options import CacheOptions, Hardware
from specc.runtime.scheduling.service import Service, checkpoint_defaults
from specc.runtime.store.locating import ModelChoice
from specc.runtime.store.recipe import is_source
from specc.tools.cli import flags
from specc.tools.command import flag, note, positive
from specc.tools.serving.choices import DEFAULT_NAME
from specc.tools.serving.triton.repository import write_model

_name = flag("--name", "Serve the model under this name.", default=DEFAULT_NAME)
_max_queue = flag(
    "--max-queue", "Refuse requests while this many wait.", type=positive, default=DEFAULT_MAX_QUEUE
)


@click.command()
@flags.model
@flag("--host", "Listen on this address; 0.0.0.0 lets other machines in.", default="127.0.0.1")
@flag("--port", "Listen on this port; 0 picks one.", type=click.IntRange(0, 65535), default=8000)
@flag(
    "--api-key",
    "Require this key on all routes but /health, /metrics and the chat page itself.",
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
    "--access-log/--no-access-log", "Log a line for each request, without its text.", default=True
)
@_name
@_max_queue
@flags.tool_format
@flags.split_reasoning
@flags.hardware
@flags.cache_tokens
@flags.prefix_sharing
@flags.generation_config
def serve(
    model: ModelChoice,
    host: str,
    port: int,
    api_key: str | None,
    origins: Sequence[str],
    access_log: bool,
    name: str,
    max_queue: int,
    hardware: Hardware,
    cache_tokens: int | None,
    prefix_sharing: bool,
    generation_config: bool,
    **defaults: Any,
) -> None:
    """Serve MODEL, which is a bundle or any SOURCE, with OpenAI's routes and a chat page."""
    with extras.importing("serve"):
        from specc.tools.serving.openai import app as openai_app
        from specc.tools.serving.openai import server as openai_server
        from specc.tools.serving.openai.access_log import AccessLog
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise SpeccError("an API key takes one or more visible ASCII characters")
    origins = [origin.removesuffix("/").lower() for origin in origins]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin) for origin in origins):
        raise SpeccError("an origin is a scheme and a host, such as http://localhost:3000, or *")
    cache = CacheOptions(cache_tokens, prefix_sharing)
    with (
        openai_server.listen(host, port) as listener,
        closing(
            Service.open(
                model.locate(hardware, note), hardware, cache, max_queue, generation_config
            )
        ) as service,
    ):
        service.defaults = {**service.defaults, **defaults}
        # Clients of other servers are used to naming a model by its source.
        aliases = [str(model.name)] if is_source(model.name) else []
        app = openai_app.create_app(service, name, api_key, origins, aliases)
        if access_log:
            app.add_middleware(AccessLog)
        url = openai_server.url_of(listener)
        note(f"Serving {name} at {url}/v1 and a chat page at {url}/")
        openai_server.run(app, listener)


@click.command()
@flags.model
@flags.output("Add the model to the Triton model repository in this folder.", required=True)
@_name
@_max_queue
@flags.threads
@flags.device("Run on this device, instead of on every GPU that the bundle can use.")
@flags.streaming
@flags.cache_tokens
@flags.prefix_sharing
@flags.generation_config
def triton(
    model: ModelChoice, output: Path, name: str, device: str | None, **settings: Any
) -> None:
    """Write MODEL as a Triton model. Its tensors are those of Triton's vLLM backend."""
    checked_threads(settings["threads"])
    CacheOptions(settings["cache_tokens"])
    bundle = model.locate(Hardware(None, device, settings["memory_budget"]), note)
    if settings.pop("generation_config"):
        checkpoint_defaults(bundle)
        settings["generation_config"] = 1
    settings["memory_budget"] = parse_budget(settings["memory_budget"])
    written = write_model(bundle, output, name, device, settings)
    note(f"Wrote {written}; serve it with tritonserver --model-repository {output}")
