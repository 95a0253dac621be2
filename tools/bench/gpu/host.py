"""Time the host's part of a step on a GPU back end. It needs no GPU.

The engines do all their own work on the host, but launch nothing. Their results come from a made-up
language, and `auto` is told that passes cost about what those of Llama-7B and 68M do on an H100.
"""

import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any, cast

import click
import numpy as np

from specc.runtime import Model
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch, TreePlan
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import CANDIDATE
from specc.runtime.engines.cuda.scores import DeviceScores
from specc.runtime.engines.scores import Grown, Scores
from specc.runtime.execution.costs import PassCosts
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import GROWN_CHILDREN, LARGE_CALLS
from specc.runtime.options import CacheOptions
from specc.runtime.scheduling.scheduler import Scheduler
from specc.runtime.scheduling.service import Service
from specc.tools.bench.gpu.random_models import LLAMA_68M, VOCAB_SIZE, write_random_bundle
from specc.tools.bench.report import format_table
from specc.tools.command import flag, max_tokens, positive
from specc.tools.main import main as run

_WORDS = 2000
_CACHE = CacheOptions(100_000)
# The seconds that a pass and a row take, for the target and then for the drafter.
_SECONDS = ((6e-3, 3e-5), (1.5e-4, 2e-6))
_MODES: dict[str, dict[str, Any]] = {
    "off": {"tree": "off"},
    "auto": {},
    "auto, sampling": {"temperature": 0.8},
    "1,1,1,1": {"tree": "1,1,1,1"},
}


def _nothing(*arguments: object) -> None:
    pass


_NO_GPU: Any = SimpleNamespace(
    **dict.fromkeys(("upload", "download", "wait", "top_k", "grow"), _nothing),
    stream=0,
    current=nullcontext,
    zeros=lambda size: 0,
    pinned=lambda size: np.zeros(size, np.uint8),
    capture=lambda work: _nothing,
)


class _Language:
    """Each word has four likely successors. The drafter knows only their probabilities."""

    def __init__(self) -> None:
        self.rng = rng = np.random.default_rng(0)
        self.best = np.zeros((_WORDS, GROWN_CHILDREN), CANDIDATE)
        self.best["token"] = [rng.choice(_WORDS, GROWN_CHILDREN, False) for _ in range(_WORDS)]
        first = 0.3 + 0.7 * rng.beta(1.2, 0.6, (_WORDS, 1))
        self.best["probability"] = np.hstack([first, (1 - first) * [0.35, 0.15, 0.1]])

    def scored(self, tokens: np.ndarray) -> np.ndarray:
        best: np.ndarray = self.best[tokens]
        rank = (best["probability"].cumsum(axis=1) < self.rng.random((len(best), 1))).sum(axis=1)
        choices = np.column_stack([best["token"], self.rng.integers(_WORDS, size=len(best))])
        best["token"][:, 0] = choices[range(len(best)), rank]
        return best

    def grown(self, root: int, plan: TreePlan) -> Grown:
        tokens, chances, sources, parents = [root], [1.0], list[int](), range(1)
        for children, nodes in plan:
            offers = [
                (chances[place] * probability, place * GROWN_CHILDREN + rank, token)
                for place in parents
                for rank, (token, _, probability) in enumerate(
                    self.best[tokens[place], :children].tolist()
                )
            ]
            parents = range(len(tokens), len(tokens) + nodes)
            for chance, source, token in sorted(offers, reverse=True)[:nodes]:
                tokens, chances, sources = [*tokens, token], [*chances, chance], [*sources, source]
        best = self.best[tokens]
        return Grown(sources, best["token"].tolist(), best["probability"].tolist())


class _IdleEngine(GraphEngine):
    def __init__(self, model: ModelEntry, language: _Language) -> None:
        capacity = Capacity(_CACHE.pages(0), model.context_length, LARGE_CALLS, VOCAB_SIZE)
        super().__init__(_NO_GPU, _NO_GPU, model, capacity, lambda bindings: _nothing)
        self._language = language
        self.inventing_seconds = 0.0

    def run(self, batch: Batch) -> Scores:
        super().run(batch)
        start, tokens = perf_counter(), batch.input_ids[batch.logit_rows]
        best = self._language.scored(tokens)
        roots = () if batch.plan is None else tokens.tolist()
        grown = [self._language.grown(root, batch.plan or ()) for root in roots]
        self.inventing_seconds += perf_counter() - start
        return DeviceScores(self._logits, best, best, grown=grown)


class _KnownCosts(PassCosts):
    def __init__(self, floor: float, per_row: float) -> None:
        self._floor, self._per_row = floor, per_row

    def record(self, rows: int, seconds: float) -> None:
        pass


def _step(model: Model, runners: Sequence[Runner], clients: int, **options: Any) -> list[float]:
    """Returns the host's milliseconds for a step, and one request's nodes and tokens in it."""

    def clock() -> float:
        return perf_counter() - sum(cast(_IdleEngine, r.engine).inventing_seconds for r in runners)

    prompts = np.random.default_rng().integers(_WORDS, size=(clients, 100)).tolist()
    start, passes = clock(), runners[0].passes
    stats = [s.result().stats for s in [model.stream(prompt, **options) for prompt in prompts]]
    steps = sum(own.target_steps for own in stats)
    return [
        1e3 * (clock() - start) / (runners[0].passes - passes),
        sum(own.drafted_nodes for own in stats) / steps,
        sum(own.new_tokens for own in stats) / steps,
    ]


@click.command(help=__doc__)
@flag("--clients", "Run this many requests at once.", type=positive, default=1)
@max_tokens(default=512)
@flag("--rounds", "Report the median of this many runs.", type=positive, default=9)
def main(clients: int, max_tokens: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_random_bundle(Path(folder), "torch", "fp16", LLAMA_68M)
        bundle, language = Bundle(folder), _Language()
        runners = [
            Runner(entry, _IdleEngine(entry, language), _CACHE, LARGE_CALLS)
            for entry in bundle.manifest.models
        ]
        for runner, seconds in zip(runners, _SECONDS, strict=True):
            runner.costs = _KnownCosts(*seconds)
        model = Model(Service(bundle, Scheduler(*runners)))
    turns = [
        [_step(model, runners, clients, max_tokens=max_tokens, **mode) for mode in _MODES.values()]
        for _ in range(rounds)
    ]
    rows = [["in a step", "the host's ms", "nodes", "tokens"]]
    for name, results in zip(_MODES, zip(*turns, strict=True), strict=True):
        rows.append([name, *(f"{median(column):.2f}" for column in zip(*results, strict=True))])
    click.echo(format_table(rows, labels=1))


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
