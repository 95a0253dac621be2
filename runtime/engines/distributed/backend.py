"""Rank 0's engine for the whole target, and the loop in which the other ranks do their parts."""

import signal
import threading
from time import perf_counter
from typing import NoReturn

import torch
from torch import Tensor, distributed

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import Backend
from specc.runtime.engines.base import Batch, Engine, Scores, Stage
from specc.runtime.engines.cpu.library import Cpu
from specc.runtime.engines.distributed import commands
from specc.runtime.engines.distributed.world import World


class LeadingBackend:
    """The drafters stay on rank 0."""

    def __init__(self, local: Backend, world: World) -> None:
        self.description = f"{local.description}, in each of {distributed.get_world_size()} ranks"
        self.plan = local.plan
        self._local = local
        self._world = world
        self._opened = 0

    @property
    def cpu(self) -> Cpu | None:
        return self._local.cpu

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        if model.weights != bundle.manifest.target.weights:
            return self._local.open(bundle, model, pages)
        with self._world.talking():
            commands.send(commands.Open(pages), self._world.commands)
            part = _Part(self._local, self._world, bundle, model, pages)
        self._opened += 1
        return _LeadingEngine(part, self._world, self._opened - 1)


def follow(local: Backend, world: World, bundle: Bundle, model: ModelEntry) -> NoReturn:
    """Until the watchdog ends the process."""
    if threading.current_thread() is threading.main_thread():
        # torchrun passes these to every rank, and rank 0 may have requests to finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    parts: list[_Part] = []
    with world.talking():
        while True:
            match commands.receive(world.commands):
                case commands.Open(pages):
                    parts.append(_Part(local, world, bundle, model, pages))
                case commands.Run(engine, batch):
                    parts[engine].run(batch)


class _Part:
    """One rank's engine, between the stage before it and the one after."""

    def __init__(
        self, local: Backend, world: World, bundle: Bundle, model: ModelEntry, pages: int
    ) -> None:
        engine = local.open(bundle, model, pages)
        assert isinstance(engine, Stage)
        self._engine = engine
        self._world = world
        self._inlet = None if model.has_embedding else torch.as_tensor(engine.hidden_in)
        self._outlet = None if world.after is None else torch.as_tensor(engine.hidden_out)
        distributed.barrier(world.commands)  # so that no pass is timed while a rank still loads

    def run(self, batch: Batch) -> Scores:
        rows, world = len(batch.slots), self._world
        if self._inlet is not None:
            distributed.recv(self._inlet[:rows], world.before, world.pipeline)
            _finish_transfer(self._inlet)
        scores = self._engine.run(batch)
        if self._outlet is not None:
            distributed.send(self._outlet[:rows], world.after, world.pipeline)
            _finish_transfer(self._outlet)
        return scores


def _finish_transfer(tensor: Tensor) -> None:
    """NCCL only enqueues, and not on the engine's stream."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


class _LeadingEngine:
    def __init__(self, part: _Part, world: World, number: int) -> None:
        self.busy_seconds = 0.0
        self._part = part
        self._world = world
        self._number = number

    def run(self, batch: Batch) -> Scores:
        start = perf_counter()
        with self._world.talking():
            commands.send(commands.Run(self._number, batch), self._world.commands)
            scores = self._part.run(batch)
        self.busy_seconds += perf_counter() - start
        return scores
