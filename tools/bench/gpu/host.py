"""Time the host's part of a step on a GPU back end. It needs no GPU.

The engines do all their own work on the host, but launch nothing. Their results come from a made-up
language, and `auto` is told that passes cost about what those of Llama-7B and 68M do on an H100.
"""

import tempfile
from contextlib import nullcontext
from functools import cache, partial
from heapq import heappop, heappush
from math import log2
from pathlib import Path
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import click
import numpy as np

from specc.runtime import Model
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Batch
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.device import Event
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import CANDIDATE
from specc.runtime.engines.cuda.scores import DeviceScores
from specc.runtime.engines.cuda.step import records
from specc.runtime.engines.cuda.step.drafting import DraftModel
from specc.runtime.engines.cuda.step.records import StepPlan, TreePlan
from specc.runtime.engines.cuda.step.stepper import StartedStep, Stepper
from specc.runtime.engines.scores import Scores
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
    **dict.fromkeys(("upload", "download", "wait", "top_k", "grow", "patch"), _nothing),
    **dict.fromkeys(("feed", "gather", "pick", "lay_out", "verify"), _nothing),
    stream=0,
    current=nullcontext,
    zeros=lambda size: 256,  # Any address will do, except null.
    pinned=lambda size: np.zeros(size, np.uint8),
    capture=lambda work: _nothing,
    event=lambda: Event(_nothing, _nothing),
    step_bytes=lambda seats: 0,
)
_DRAFTER = records.DRAFTERS.index("draft-0")


class _Node(NamedTuple):
    bin: int  # The lower, the likelier.
    path: tuple[int, ...]


class _Language:
    """Each word has four likely successors. The drafter knows only their probabilities."""

    def __init__(self) -> None:
        self.inventing_seconds = 0.0
        self._rng = rng = np.random.default_rng(0)
        self._next = [rng.choice(_WORDS, GROWN_CHILDREN, False).tolist() for _ in range(_WORDS)]
        first = 0.3 + 0.7 * rng.beta(1.2, 0.6, (_WORDS, 1))
        self._shares = np.hstack([first, (1 - first) * [0.35, 0.15, 0.1]])
        self.tree = cache(self._tree)

    def after(self, token: int) -> tuple[int, bool]:
        """Draws the next word, and says whether it is the likeliest."""
        rank = int(self._shares[token].cumsum().searchsorted(self._rng.random()))
        return [*self._next[token], int(self._rng.integers(_WORDS))][rank], rank == 0

    def _tree(self, root: int, plan: TreePlan, most: int, is_chain: bool) -> list[_Node]:
        """Lists the nodes that a drafter with these levels would offer, the likeliest first."""
        nodes: list[_Node] = []
        waiting: list[tuple[float, tuple[int, ...]]] = [(-1.0, (root,))]
        room = [1, *(level.nodes for level in plan), 0]  # Only so many nodes have children.
        while waiting and len(nodes) <= most:
            chance, path = heappop(waiting)
            own_bin = 0 if is_chain else int(-records.BINS_PER_HALVING * log2(-chance))
            if own_bin >= records.CHANCE_BINS:
                break
            nodes.append(_Node(own_bin, path))
            room[len(path) - 1] -= 1
            for rank in (
                range(1 if is_chain else GROWN_CHILDREN) if room[len(path) - 1] >= 0 else ()
            ):
                child = *path, self._next[path[-1]][rank]
                heappush(waiting, (chance * self._shares[path[-1], rank], child))
        return nodes[1:]


class _IdleEngine(GraphEngine):
    def __init__(self, model: ModelEntry, language: _Language) -> None:
        capacity = Capacity(_CACHE.pages(0), model.context_length, LARGE_CALLS, VOCAB_SIZE)
        super().__init__(_NO_GPU, _NO_GPU, model, capacity, lambda bindings: _nothing)
        self._language = language

    def summarise(self, batch: Batch) -> Scores:
        super().summarise(batch)
        start, tokens = perf_counter(), batch.input_ids[batch.logit_rows].tolist()
        best = np.ones((len(tokens), GROWN_CHILDREN), CANDIDATE)
        best["token"][:, 0] = [self._language.after(token)[0] for token in tokens]
        self._language.inventing_seconds += perf_counter() - start
        return DeviceScores(self.logits, best, best)


class _IdleStepper(Stepper):
    """It writes the report that the kernels would, without the free drafters."""

    def __init__(self, target: GraphEngine, drafter: GraphEngine, language: _Language) -> None:
        super().__init__(target, {0: DraftModel(drafter)})
        self._language, self._texts = language, dict[int, np.ndarray]()
        write = self.memory.write_sequence

        def write_and_keep(seat: int, sequence: np.ndarray) -> None:
            write(seat, sequence)
            self._texts[seat] = sequence

        self.memory.write_sequence = write_and_keep  # type: ignore[method-assign]

    def start(self, orders: np.ndarray, plan: StepPlan, *more: Any, **named: Any) -> StartedStep:
        step, start = super().start(orders, plan, *more, **named), perf_counter()
        orders = step.orders
        received = step.frame.received[: records.report_bytes(len(orders))]
        received[:] = 0
        summary, outcomes = records.read_report(received)
        trees = [self._offered(order, plan) for order in orders]
        ranked = sorted((n.bin, place, n.path) for place, own in enumerate(trees) for n in own)
        kept = {node[1:] for node in ranked[: plan.rows - len(orders)]}
        np.add.at(summary["chances"], [node[0] for node in ranked], 1)
        np.add.at(outcomes["rows"], [*range(len(orders)), *(place for place, _ in kept)], 1)
        for place, (seat, outcome) in enumerate(zip(orders["seat"], outcomes, strict=True)):
            text = self._texts[seat]
            path, most = (int(text["root"]),), text["end"] - text["length"] - 1
            while len(path) <= most and (len(path) == 1 or (place, path) in kept):
                token, is_first = self._language.after(path[-1])
                path += (token,)  # type: ignore[assignment]
                summary["first_guesses"][0] += bool(trees[place])
                summary["first_hits"][0] += is_first and bool(trees[place])
            outcome["count"] = count = len(path) - 1
            outcome["written"][:count, 1], outcome["winners"][:] = path[1:], _DRAFTER
            outcome["drafted"][0] = text["length"] if trees[place] else 0
            text["root"], text["length"] = path[-1], text["length"] + count
        self._language.inventing_seconds += perf_counter() - start
        return step

    def _offered(self, order: np.void, plan: StepPlan) -> list[_Node]:
        if (call := order["drafts"][0]["call"]) < 0:
            return []
        root, nodes = int(self._texts[order["seat"]]["root"]), int(order["max_nodes"])
        return self._language.tree(root, plan.calls[call].plan, nodes, bool(order["is_fixed"]))


class _KnownCosts(PassCosts):
    def __init__(self, floor: float, per_row: float) -> None:
        self._floor, self._per_row = floor, per_row

    def record(self, rows: int, seconds: float) -> None:
        pass


def _step(
    model: Model, target: Runner, language: _Language, clients: int, **options: Any
) -> list[float]:
    """Returns the host's milliseconds for a step, and one request's nodes and tokens in it."""

    def clock() -> float:
        return perf_counter() - language.inventing_seconds

    prompts = np.random.default_rng().integers(_WORDS, size=(clients, 100)).tolist()
    start, passes = clock(), target.passes
    stats = [s.result().stats for s in [model.stream(prompt, **options) for prompt in prompts]]
    steps = sum(own.target_steps for own in stats)
    return [
        1e3 * (clock() - start) / (target.passes - passes),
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
        engines = [_IdleEngine(entry, language) for entry in bundle.manifest.models]
        runners = [Runner(engine.model, engine, _CACHE, LARGE_CALLS) for engine in engines]
        for runner, seconds in zip(runners, _SECONDS, strict=True):
            runner.costs = _KnownCosts(*seconds)
        scheduler = Scheduler(*runners)
        assert scheduler.residents
        scheduler.residents.seating.stepper = _IdleStepper(engines[0], engines[1], language)
        measure = partial(_step, Model(Service(bundle, scheduler)), runners[0], language, clients)
    turns = [
        [measure(max_tokens=max_tokens, **mode) for mode in _MODES.values()] for _ in range(rounds)
    ]
    rows = [["in a step", "the host's ms", "nodes", "tokens"]]
    for name, results in zip(_MODES, zip(*turns, strict=True), strict=True):
        rows.append([name, *(f"{median(column):.2f}" for column in zip(*results, strict=True))])
    click.echo(format_table(rows, labels=1))


if __name__ == "__main__":
    run("__main__:main", f"python -m {__spec__.name}")
