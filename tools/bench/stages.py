"""Serve one batch from the bundles WHOLE and STAGED in turns, with a thread for each process."""

import sys
from itertools import cycle
from pathlib import Path
from time import perf_counter

import click

from specc.runtime.bundle.manifest import Manifest
from specc.tools.bench.processes import (
    LOOPBACK,
    SPECC,
    Server,
    free_ports,
    openai_server,
    start_server,
)
from specc.tools.command import flag, max_tokens, positive
from specc.tools.main import main as run
from specc.tools.prompts.files import built_in_prompts

_FLAGS = ("--threads", 1, "--no-prefix-sharing")


@click.command(help=__doc__)
@click.argument("whole", type=Path)
@click.argument("staged", type=Path)
@flag("--batch", "Send this many prompts at once.", type=click.IntRange(1, 64), default=64)
@max_tokens(default=32)
@flag("--rounds", "Take this many turns.", type=positive, default=2)
def main(whole: Path, staged: Path, batch: int, max_tokens: int, rounds: int) -> None:
    lines = cycle(built_in_prompts(many=True))
    prompts = [f"{number}. {next(lines).prompt}" for number in range(batch)]
    body = {"prompt": prompts, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", LOOPBACK]
    torchrun += ["--master-port", str(*free_ports(1)), "--no-python"]
    ranks = ["--nproc-per-node", Manifest.read(staged).world_size]
    with (
        openai_server(whole, *_FLAGS) as alone,
        start_server(
            lambda port: [*torchrun, *ranks, SPECC, "serve", staged, "--port", port, *_FLAGS]
        ) as pipeline,
    ):
        turns = [(_timed(alone, body), _timed(pipeline, body)) for _ in range(rounds)]
    for (slow, expected), (fast, texts) in turns:  # This comes after torchrun's last output.
        same = "the same" if texts == expected else "DIFFERENT"
        click.echo(f"{slow:.1f} s and {fast:.1f} s: {slow / fast:.2f}x, with {same} answers")


def _timed(server: Server, body: object) -> tuple[float, list[str]]:
    start = perf_counter()
    answer = server.post("/v1/completions", body)
    return perf_counter() - start, [choice["text"] for choice in answer["choices"]]


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
