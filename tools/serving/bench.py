"""Measure what serving a bundle costs and saves."""

import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import click

from specc.runtime import Result, load
from specc.runtime.options import ServerOptions
from specc.runtime.system import peak_memory, resident_memory
from specc.tools.bench.decoding import decode_totals, ratio, same_tokens
from specc.tools.bench.processes import Server, fetch, openai_server, triton_server
from specc.tools.bench.report import SAME_OUTPUT
from specc.tools.bench.timing import rotations
from specc.tools.command import flag
from specc.tools.main import main as run
from specc.tools.prompts.files import built_in_prompts
from specc.tools.serving.agents import fleet_table
from specc.tools.serving.fleet import router_flag
from specc.tools.serving.neighbours import grammars_table, refusals_table, sharing_table
from specc.tools.serving.restarts import restart_table, writing_cost
from specc.tools.serving.triton.repository import write_model

_TASK = "Write a Python function that reads every row of the SQLite table {} and saves them as CSV."
_TABLES = "users orders invoices products payments reviews tickets events flights books songs shops"
_CHAT = "/v1/chat/completions"
_bundle = click.argument("bundle", type=click.Path(exists=True, path_type=Path))


def _prompts() -> list[str]:
    return [str(line.prompt) for line in built_in_prompts(many=True)]


def _events(url: str, body: Any) -> list[Any]:
    with fetch(url, body) as response:
        return [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@_bundle
@click.argument("triton_python", type=click.Path(exists=True, path_type=Path))
@flag("--prompts count", "Send this many of the built-in prompts.", default=12)
def servers(bundle: Path, triton_python: Path, count: int) -> None:
    """Time streamed requests, one at a time: embedded, and through each server."""
    options: dict[str, Any] = {"max_tokens": 128, "temperature": 0}
    with ExitStack() as held:
        repository = Path(held.enter_context(tempfile.TemporaryDirectory(dir=bundle.parent)))
        write_model(bundle, repository, "specc", ServerOptions())
        triton = held.enter_context(triton_server(triton_python, repository)).url
        openai = held.enter_context(openai_server(bundle)).url
        model = held.enter_context(load(bundle))

        def through_openai(prompt: str) -> str:
            body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **options}
            events = _events(openai + _CHAT, body)
            return "".join(event["choices"][0]["delta"]["content"] for event in events)

        def through_triton(prompt: str) -> str:
            body = {"text_input": prompt, "parameters": {"stream": True, "raw": False, **options}}
            events = _events(f"{triton}/v2/models/specc/generate_stream", body)
            return "".join(event["text_output"] for event in events)

        ways: dict[str, Callable[[str], str]] = {
            "embedded": lambda prompt: "".join(model.stream(prompt, **options)),
            "specc serve": through_openai,
            "Triton": through_triton,
        }
        seconds, orders = dict.fromkeys(ways, 0.0), rotations(ways)
        for prompt in _prompts()[:count]:
            answers = set()
            for way in next(orders):
                start = time.perf_counter()
                answers.add(ways[way](prompt))
                seconds[way] += time.perf_counter() - start
            if len(answers) > 1:
                click.echo(f"the answers differ for: {prompt}")
    for way, total in seconds.items():
        click.echo(f"{way}: {total:.1f} s, {seconds['embedded'] / total:.2f} of the embedded speed")


@main.command()
@_bundle
@flag("--history", "Make the first turn at least this many tokens long.", default=1000)
def second_turn(bundle: Path, history: int) -> None:
    """Time the first token of a chat's second answer in `specc serve`, with no key and no cache."""
    with openai_server(bundle) as server:

        def ask(chat: list[Any], **fields: Any) -> Any:
            return server.post(
                _CHAT, {"messages": chat, "temperature": 0, "max_tokens": 1} | fields
            )

        seconds = {"no key": 0.0, "no cache": 0.0}
        for seed in range(3):
            # Each line has about 20 tokens.
            lines = random.Random(seed).choices(_prompts(), k=history // 20)
            chat = [{"role": "user", "content": "Answer the first of these.\n" + "\n".join(lines)}]
            chat.append(ask(chat, max_tokens=64)["choices"][0]["message"])
            chat.append({"role": "user", "content": "Thank you. Now answer the second."})
            for way, salt in zip(seconds, (None, f"unused {seed}"), strict=True):
                start = time.perf_counter()
                usage = ask(chat, cache_salt=salt)["usage"]
                seconds[way] += (taken := time.perf_counter() - start)
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                click.echo(
                    f"{way}: {usage['prompt_tokens']} tokens, {cached} cached, {taken:.2f} s"
                )
    click.echo(f"{seconds['no cache'] / seconds['no key']:.1f} times sooner than with no cache")


@main.command()
@_bundle
@flag("--tokens", "Make the system prompt this long.", default=2000)
@flag("--rounds", "Restart this often for each figure.", default=3)
def restart(bundle: Path, tokens: int, rounds: int) -> None:
    """Time the first token after a restart, with and without a prefix cache on the disk."""
    click.echo(restart_table(bundle, tokens, rounds))


@main.command()
@_bundle
@flag("--rounds", "Answer this many prompts.", default=48)
def writing(bundle: Path, rounds: int) -> None:
    """Time decoding while the prefix cache is written to the disk, and while it is not."""
    click.echo(writing_cost(bundle, rounds))


@main.command()
@_bundle
@router_flag
def agents(bundle: Path, router: str) -> None:
    """Run ten agents behind a router, while one of two replicas is drained or killed."""
    click.echo(fleet_table(bundle, router))


@main.command()
@_bundle
def schemas(bundle: Path) -> None:
    """Time a request with a schema beside many new schemas, and beside slow grammars."""
    with openai_server(bundle) as server:
        click.echo(grammars_table(server))


@main.command()
@_bundle
def similar(bundle: Path) -> None:
    """Time one coding task over a dozen table names, with and without learning between requests."""
    models = {sharing: load(bundle, prefix_sharing=sharing) for sharing in (True, False)}
    results: dict[bool, list[Result]] = {sharing: [] for sharing in models}
    for table, sharing in product(_TABLES.split(), models):
        results[sharing].append(models[sharing].generate(_TASK.format(table), max_tokens=128))
    for sharing, own in results.items():
        tokens, steps, seconds = decode_totals(own[len(own) // 2 :])
        click.echo(
            f"{'with' if sharing else 'without'} sharing, over the second half: "
            f"{ratio(tokens, steps):.2f} tokens per step, {ratio(tokens, seconds):.1f} tokens/s"
        )
    click.echo(f"same output: {SAME_OUTPUT[same_tokens(*results.values())]}")


@main.command()
@_bundle
@flag("--memory-budget", "Give the server this much memory.", default="4GB", metavar="SIZE")
def neighbours(bundle: Path, memory_budget: str) -> None:
    """Time a small request beside requests that are too large, and beside greedy ones."""
    with openai_server(bundle, "--memory-budget", memory_budget) as server:
        click.echo(refusals_table(server))
        click.echo(f"{peak_memory(server.process.pid) / 1e6:,.0f} MB in use, of {memory_budget}\n")
    with openai_server(bundle) as server:  # A budget has no room for so large a tree.
        click.echo(sharing_table(server))


@main.command()
@_bundle
@flag("--requests count", "Send this many requests in all.", default=2000)
def soak(bundle: Path, count: int) -> None:
    """Track the server's memory under mixed requests, some of them bad and some abandoned."""
    outcomes: Counter[str] = Counter()
    with openai_server(bundle, "--cache-tokens", 1024) as server, ThreadPoolExecutor(16) as clients:
        for part in range(10):
            seeds = range(part * count // 10, (part + 1) * count // 10)
            outcomes.update(clients.map(lambda seed: _mixed_request(server, seed), seeds))
            click.echo(f"{seeds.stop} requests: {resident_memory(server.process.pid) / 1e6:.1f} MB")
        time.sleep(1)  # The last abandoned requests need time to be cancelled.
        click.echo(dict(outcomes))
        for line in fetch(f"{server.url}/metrics").read().decode().splitlines():
            if line.startswith(("specc_pages", "specc_preemptions", "specc_requests")):
                click.echo(line)


def _mixed_request(server: Server, seed: int) -> str:
    rng = random.Random(seed)
    body = {
        "messages": [{"role": "user", "content": " ".join(rng.sample(_prompts(), 2))}],
        "max_tokens": rng.choice([0, 1, 4, 12, 24, 48]),
        "temperature": rng.choice([0, 0.8]),
        "seed": rng.choice([None, seed]),
        "tree": rng.choice(["auto", "auto", "auto", "off", "2,1", "wrong"]),
        "logprobs": rng.random() < 0.2,
        "stream": rng.random() < 0.5,
    }
    if rng.random() < 0.25:
        with closing(server.send(_CHAT, json.dumps(body | {"max_tokens": 200}).encode())):
            time.sleep(rng.random() * 0.3)
        return "abandoned"
    try:
        fetch(server.url + _CHAT, body).read()
    except HTTPError as refusal:
        return f"status {refusal.code}"
    return "answered"


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
