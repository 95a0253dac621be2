"""Chooses between the CUDA engine and plain torch operations, for each model."""

import logging
from functools import partial
from typing import Any

import torch

from specc.models.decoder import Decoder
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.base import Engine
from specc.runtime.engines.cuda import requirements
from specc.runtime.engines.cuda.buckets import Capacity
from specc.runtime.engines.cuda.build import kernel_library
from specc.runtime.engines.cuda.engine import GraphEngine
from specc.runtime.engines.cuda.kernels import Kernels
from specc.runtime.engines.cuda.planning import on_cuda_engine, plan_on_gpu
from specc.runtime.engines.cuda.tuning import TileTuner
from specc.runtime.engines.memory import MemoryPlan, Needs, plan_on_host
from specc.runtime.engines.torch.graphed import TorchDevice, decoder_forward
from specc.runtime.engines.torch.plain import PlainEngine
from specc.runtime.engines.torch.sharding import join_exactly, join_shards
from specc.runtime.engines.torch.weights import load_decoder

_log = logging.getLogger("specc")


class PlainBackend:
    cpu = None

    def __init__(
        self, device: torch.device, description: str, plan: MemoryPlan, shard_group: Any
    ) -> None:
        self.description = description
        self.plan = plan
        self._device = device
        self._shard_group = shard_group

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        return PlainEngine(self._load(bundle, model), model.contract, pages)

    def _load(self, bundle: Bundle, model: ModelEntry) -> Decoder:
        decoder = load_decoder(bundle, model, self._device, self.plan.streamed_layers(model))
        if self._shard_group is not None and model not in bundle.manifest.drafters:
            if model.exact:
                join_exactly(decoder, self._shard_group)
            else:
                join_shards(decoder, self._shard_group, self._device)
        return decoder


class GpuBackend(PlainBackend):
    """A model runs on the CUDA engine, unless it is in fp32 or has a size that the engine lacks."""

    def __init__(self, needs: Needs, index: int, shard_group: Any = None) -> None:
        requirements.require_driver()
        if not torch.cuda.is_available():
            raise requirements.refuse(
                f"torch {torch.__version__} cannot use this GPU", "install a CUDA build that can"
            )
        requirements.require_gpu(index, torch.cuda.device_count())
        name = torch.cuda.get_device_name(index)
        halves = on_cuda_engine(needs.models)
        self._on_engine = {model.weights for model in halves}
        if halves:
            requirements.require_kernels_fit(halves, name, torch.cuda.get_device_capability(index))
        torch.cuda.empty_cache()  # Memory that torch has cached must count as free.
        plan = plan_on_gpu(needs, name, *torch.cuda.mem_get_info(index))
        super().__init__(torch.device("cuda", index), f"torch on {name}", plan, shard_group)
        self._kernels = Kernels(kernel_library()) if halves else None
        self._graphs, self._gpu = TorchDevice(self._device), name

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        try:
            is_able = on_cuda_engine([model]) if model.vision else model.weights in self._on_engine
            if self._kernels is None or not is_able:
                if part := requirements.needs_plain_torch(model.architecture):
                    _log.warning("%s has %s, so it runs in slow, plain torch", model.name, part)
                return super().open(bundle, model, pages)
            with self._graphs.current():
                decoder = self._load(bundle, model)
            forward = partial(decoder_forward, decoder, model, self._graphs, self._kernels)
            tuner = TileTuner(self._graphs, self._kernels, self._gpu)
            # Transfers would swamp the timings, and ranks must all run the same passes.
            tunes = self._shard_group is None and not self.plan.streamed_layers(model)
            capacity = Capacity.of(bundle, model, pages, self.plan)
            return GraphEngine(
                self._graphs, self._kernels, model, capacity, forward, tuner if tunes else None
            )
        except torch.OutOfMemoryError as error:
            raise requirements.refuse(
                f"the GPU ran out of memory for {model.name}", "free some of it"
            ) from error


def open_torch(
    needs: Needs, threads: int | None, gpu: int | None, cpu_only: bool, shard_group: Any
) -> PlainBackend:
    if gpu is not None or (not cpu_only and torch.cuda.is_available()):
        return GpuBackend(needs, gpu or 0, shard_group)
    if threads is not None:
        torch.set_num_threads(threads)
    description = f"torch on the CPU, {torch.get_num_threads()} threads"
    return PlainBackend(torch.device("cpu"), description, plan_on_host(needs), shard_group)
