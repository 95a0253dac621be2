"""Connects the ranks, and makes the process groups through which they communicate.

Ranks are numbered stage by stage, and rank 0 begins the *last* stage. So a pass ends where its
scores are needed, and no logits ever travel.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from specc.runtime.bundle.manifest import Manifest
from specc.runtime.engines.base import Batch
from specc.runtime.engines.distributed.commands import Channel
from specc.runtime.engines.distributed.completion import complete
from specc.runtime.engines.distributed.watchdog import Watchdog
from specc.runtime.errors import SpeccError, UnavailableError
from specc.runtime.limits import RENDEZVOUS_SECONDS

_FOR_EVER = timedelta(days=3650)  # Collectives never time out, since the watchdog finds lost ranks.


class World:
    def __init__(self, manifest: Manifest, device: torch.device) -> None:
        if distributed.is_initialized():
            raise SpeccError("this process has joined a group already; load one such bundle, once")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        try:
            distributed.init_process_group("gloo", timeout=timedelta(seconds=RENDEZVOUS_SECONDS))
        except (RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise SpeccError(f"the ranks cannot meet ({cause}); check torchrun's flags") from error
        _require_one_bundle(manifest)
        self.rank = distributed.get_rank()
        size, width = manifest.world_size, manifest.tensor_parallel
        self.before = (self.rank - width) % size
        self.after = (self.rank + width) % size if self.rank >= width else None

        transport = "nccl" if device.type == "cuda" else "gloo"
        self.everyone: Any = distributed.new_group(backend="gloo", timeout=_FOR_EVER)
        self.commands = Channel(manifest.target.contract, self.everyone)
        self.pipeline: Any = distributed.new_group(backend=transport, timeout=_FOR_EVER)
        # torch needs every rank to make every group, even those that it is not in.
        stages = [
            distributed.new_group([*range(first, first + width)], _FOR_EVER, transport)
            for first in range(0, size, width)
        ]
        self.stage: Any = stages[self.rank // width]
        self.started: deque[Batch] = deque()  # Rank 0 has yet to finish these passes.
        self._device = device
        self._watchdog = Watchdog()
        weakref.finalize(self, self._watchdog.stop)

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Sets this thread's GPU, which starts as GPU 0, and reports a lost peer clearly."""
        try:
            with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
                yield
        except RuntimeError as error:
            if _is_about_a_peer(error):
                self._watchdog.await_verdict()
                raise cut_off(error) from error
            raise


def cut_off(error: RuntimeError) -> UnavailableError:
    """Keeps all of the error's lines, since NCCL does not give the cause on the first."""
    cause = " ".join(str(error).split())
    return UnavailableError(f"the ranks cannot talk ({cause:.600}); start them all again")


def _is_about_a_peer(error: RuntimeError) -> bool:
    # Gloo's errors have no type of their own.
    return isinstance(error, distributed.DistError) or "gloo" in str(error).lower()


def _require_one_bundle(manifest: Manifest) -> None:
    own = torch.tensor(list(bytes.fromhex(manifest.digest)), dtype=torch.uint8)
    digests = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    complete(distributed.all_gather(digests, own, async_op=True))
    for rank, digest in enumerate(digests):
        if not digest.equal(digests[0]):
            raise SpeccError(f"rank {rank} has another bundle than rank 0; copy one to every host")
