"""Serve BUNDLE from several replicas behind a router, all on loopback.

Give the replicas' own flags after --. They are those of `specc serve`.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import click

from specc.runtime import SpeccError, extras
from specc.runtime.system import usable_cores
from specc.tools.bench.processes import (
    LOOPBACK,
    SPECC,
    Server,
    free_ports,
    openai_server,
    start_server,
)
from specc.tools.command import flag, note, positive
from specc.tools.main import main as run

# A router's defaults take minutes to notice a lost replica, and retry on that same replica, since
# it has the prefix. With these it turns to another before the retries are spent.
ROUTER_FLAGS = (
    *("--policy", "cache_aware"),
    *("--health-check-interval-secs", "1", "--health-failure-threshold", "2"),
    *("--cb-failure-threshold", "2", "--cb-timeout-duration-secs", "5"),
)
SHUTDOWN_DELAY = 4  # Those health checks take up to this many seconds to fail.
_COMMANDS = {
    "vllm-router": ["vllm-router", "--log-level", "error"],
    "smg": ["smg", "launch", "--log-level", "error", "--disable-tokenizer-autoload"],
}

router_flag = flag(
    "--router", "Put this router in front.", type=click.Choice(_COMMANDS), default="vllm-router"
)


class Fleet(NamedTuple):
    router: Server
    replicas: list[Server]


@contextmanager
def start_fleet(
    bundle: Path, router: str, replicas: int = 2, port: int = 0, flags: Sequence[object] = ()
) -> Iterator[Fleet]:
    name, *words = _COMMANDS[router]
    path = os.pathsep.join([str(SPECC.parent), os.environ.get("PATH", "")])
    if not (program := shutil.which(name, path=path)):
        remedy = "`pip install smg`" if name == "smg" else extras.install_line("fleet")
        raise SpeccError(f"{name} is not installed; install it with {remedy}")
    if name == "smg" and "SPECC_API_KEY" in os.environ:
        raise SpeccError("smg does not find a replica that needs a key; unset SPECC_API_KEY")
    flags = (
        "--threads",
        max(usable_cores() // replicas, 1),
        "--shutdown-delay",
        SHUTDOWN_DELAY,
        *flags,
    )

    with ExitStack() as held:
        started = [held.enter_context(openai_server(bundle, *flags)) for _ in range(replicas)]
        for replica in started:  # They all drain at once.
            held.callback(replica.process.terminate)

        def command(port: int, metrics_port: int) -> list[object]:
            return [
                *(program, *words, *ROUTER_FLAGS),
                *("--host", LOOPBACK, "--port", port),
                *("--prometheus-host", LOOPBACK, "--prometheus-port", metrics_port),
                # By default a router lets any web page call it.
                *("--cors-allowed-origins", f"http://{LOOPBACK}:{port}"),
                *("--worker-urls", *(each.url for each in started)),
            ]

        own, metrics = free_ports(2)
        front = start_server(command, "/readiness", [port or own, metrics])
        yield Fleet(held.enter_context(front), started)


@click.command(help=__doc__)
@click.argument("bundle", type=click.Path(exists=True, path_type=Path))
@click.argument("flags", nargs=-1)
@router_flag
@flag("--replicas", "Start this many servers.", type=positive, default=2)
@flag("--port", "Have the router listen on this port.", type=click.IntRange(0, 65535), default=8000)
def main(bundle: Path, flags: Sequence[str], router: str, replicas: int, port: int) -> None:
    with start_fleet(bundle, router, replicas, port, flags) as fleet, suppress(KeyboardInterrupt):
        note(f"{router} serves {replicas} replicas at {fleet.router.url}/v1")
        raise SpeccError(f"{router} has ended, with status {fleet.router.process.wait()}")


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
