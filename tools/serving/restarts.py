"""Measures what the prefix cache on disk saves after a restart, and what writing it costs."""

import random
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median, quantiles

from specc.runtime import Model, SpeccError, load
from specc.runtime.bundle.files import Bundle
from specc.tools.bench.processes import openai_server
from specc.tools.bench.report import format_table
from specc.tools.bench.timing import Timer, medians_in_turns, rotations
from specc.tools.prompts.files import built_in_prompts

_QUESTION = {"role": "user", "content": "Which of these is the shortest?"}
_TREE = "1,1,1,1"  # It is fixed, so both models do the same work.
_NEW_TOKENS = 96
_SETTLING_SECONDS = 0.05  # The last write must not fall into the other model's turn.


def restart_table(bundle: Path, tokens: int, rounds: int) -> str:
    """Each figure is the first request to a new server, which has been asked the same before."""
    tokenizer = Bundle(bundle).tokenizer
    lines = random.Random(0).choices(_prompts(), k=tokens)
    system = tokenizer.decode(tokenizer.encode("\n".join(lines)).ids[:tokens])
    chat = [{"role": "system", "content": system}, _QUESTION]
    body = {"messages": chat, "temperature": 0, "logprobs": True, "cache_salt": "benchmark"}
    answers = []

    with tempfile.TemporaryDirectory(dir=bundle.parent) as folder:

        def first_token(*flags: object, max_tokens: int = 1) -> float:
            with openai_server(bundle, "--no-access-log", *flags) as server:
                start = time.perf_counter()
                reply = server.post("/v1/chat/completions", body | {"max_tokens": max_tokens})
                answers.append(reply["choices"][0]["logprobs"]["content"][:1])
                return time.perf_counter() - start

        cached = partial(first_token, "--prefix-cache-dir", folder)
        cached(max_tokens=16)  # A draft model reads the prompt only after the first token.
        timers: dict[str, Timer] = {"no cache": first_token, "from the disk": cached}
        seconds = medians_in_turns(timers, rounds)
        size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
    if any(answer != answers[0] for answer in answers):
        raise SpeccError("the cache has changed the first token, or its log-probability")
    rows = [[f"with {size / 1e6:,.0f} MB of files", "first token, s", "times sooner"]]
    rows += [[way, f"{s:.2f}", f"{seconds['no cache'] / s:.1f}"] for way, s in seconds.items()]
    return format_table(rows, labels=1)


def writing_cost(bundle: Path, rounds: int) -> str:
    with ExitStack() as held:
        folder = held.enter_context(tempfile.TemporaryDirectory(dir=bundle.parent))
        models = [held.enter_context(load(bundle, prefix_cache_dir=own)) for own in (folder, None)]
        ratios, orders = [], rotations(models)
        for number, prompt in enumerate(islice(cycle(_prompts()), rounds)):
            seconds = {model: _decode(model, prompt, str(number)) for model in next(orders)}
            ratios.append(seconds[models[0]] / seconds[models[1]])
    low, _, high = quantiles(2 * ratios)
    return (
        f"with the cache on disk, decoding takes {median(ratios):.3f} times as long; "
        f"half of the prompts lie between {low:.3f} and {high:.3f}"
    )


def _decode(model: Model, prompt: str, salt: str) -> float:
    lengths = {"max_tokens": _NEW_TOKENS, "ignore_eos": True}
    stats = model.generate(prompt, tree=_TREE, cache_salt=salt, **lengths).stats
    time.sleep(_SETTLING_SECONDS)
    return stats.decode_seconds


def _prompts() -> list[str]:
    return [str(line.prompt) for line in built_in_prompts(many=True)]
