"""Rank 0's engine for the whole target, and the loop in which the other ranks do their parts."""

import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.base import Batch, Engine
from specc.runtime.engines.distributed import commands
from specc.runtime.engines.distributed.world import World
from specc.runtime.engines.scores import Scores


class LeadingBackend:
    """Rank 0's back end. It opens the target on every rank, and the drafters only on rank 0."""

    def __init__(self, local: Backend, world: World) -> None:
        self.description = f"{local.description}, in each of {distributed.get_world_size()} ranks"
        self.plan, self.cpu = local.plan, local.cpu
        self._local = local
        self._world = world
        self._opened = 0

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        if model.weights != bundle.manifest.target.weights:
            return self._local.open(bundle, model, pages)
        with self._world.talking():
            for transfer in self._world.commands.send(commands.Open(pages)):
                transfer.wait()
            part = _Part(self._local, self._world, bundle, model, pages)
        self._opened += 1
        return _LeadingEngine(part, self._world, self._opened - 1, bundle.manifest.stages)


def follow(local: Backend, world: World, bundle: Bundle, model: ModelEntry) -> NoReturn:
    """Runs rank 0's commands until the watchdog ends the process."""
    if threading.current_thread() is threading.main_thread():
        # torchrun passes these to every rank, and rank 0 may have requests to finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    parts: list[_Part] = []
    with world.talking():
        while True:
            match world.commands.receive():
                case commands.Open(pages):
                    parts.append(_Part(local, world, bundle, model, pages))
                case commands.Run(engine, batch):
                    parts[engine].run(batch)


class _Part:
    """One rank's engine. It receives hidden states from the stage before, and sends them on."""

    def __init__(
        self, local: Backend, world: World, bundle: Bundle, model: ModelEntry, pages: int
    ) -> None:
        self.engine = engine = local.open(bundle, model, pages)
        self._world = world
        hidden = {name: torch.as_tensor(buffer) for name, buffer in engine.hidden.items()}
        self._inlets = [hidden[name] for name in model.contract.inputs if name in hidden]
        sent = () if world.after is None else model.contract.outputs
        self._outlets = [hidden[name] for name in sent]
        distributed.barrier(world.everyone)  # No pass may be timed while a rank still loads.

    def run(self, batch: Batch) -> Scores:
        rows, world = len(batch.slots), self._world
        for inlet in self._inlets:
            distributed.recv(inlet[:rows], world.before, world.pipeline)
            _finish_transfer(inlet)
        scores = self.engine.run(batch)
        for outlet in self._outlets:
            distributed.send(outlet[:rows], world.after, world.pipeline)
            _finish_transfer(outlet)
        return scores


def _finish_transfer(tensor: Tensor) -> None:
    """Waits for NCCL, which only enqueues a transfer, and not on the engine's stream."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


class _LeadingEngine(Engine):
    def __init__(self, part: _Part, world: World, number: int, stages: int) -> None:
        self.stages, self.exact = stages, part.engine.exact
        self.features = part.engine.features  # Rank 0 is the last stage, so it gets them all.
        self._part = part
        self._world = world
        self._number = number

    def run(self, batch: Batch) -> Scores:
        return self.start(batch)()

    def start(self, batch: Batch) -> Callable[[], Scores]:
        with self._world.talking():
            transfers = self._world.commands.send(commands.Run(self._number, batch))
        self._world.started.append(batch)
        return partial(self._finish, batch, transfers)

    def _finish(self, batch: Batch, transfers: Sequence[Any]) -> Scores:
        if self._world.started.popleft() is not batch:  # It would get the wrong hidden states.
            raise RuntimeError("the ranks have begun another pass, which must be finished first")
        start = perf_counter()
        with self._world.talking():
            scores = self._part.run(batch)
            for transfer in transfers:
                transfer.wait()
        self.busy_seconds += perf_counter() - start
        return scores
