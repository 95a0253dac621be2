"""Loads a bundle's weights into the decoder, and gives it the engine that suits the device."""

import warnings
from collections.abc import Sequence

import torch

from specc.models.architecture import Architecture
from specc.models.decoder import Decoder
from specc.runtime.bundle import Bundle
from specc.runtime.cache import CacheOptions
from specc.runtime.engines.contract import Engine
from specc.runtime.engines.cpu import Cpu
from specc.runtime.engines.cuda import requirements
from specc.runtime.engines.cuda.build import kernel_library
from specc.runtime.engines.cuda.engine import GraphEngine, buffer_bytes
from specc.runtime.engines.cuda.kernels import HALF_TYPES, Kernels
from specc.runtime.engines.torch.graphed import DecoderForward, TorchDevice
from specc.runtime.engines.torch.plain import PlainEngine
from specc.runtime.manifest import ModelEntry


class PlainBackend:
    cpu: Cpu | None = None

    def __init__(self, device: torch.device, description: str) -> None:
        self.description = description
        self._device = device

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        return PlainEngine(load_decoder(bundle, model, self._device), model, pages)


class GpuBackend(PlainBackend):
    """Half precision gets the kernel and CUDA graphs, and fp32 plain operations."""

    def __init__(
        self, models: Sequence[ModelEntry], weight_bytes: int, cache: CacheOptions, index: int
    ) -> None:
        requirements.require_driver()
        if not torch.cuda.is_available():
            raise requirements.refuse(
                f"torch {torch.__version__} cannot use this GPU", "install a CUDA build that can"
            )
        requirements.require_gpu(index, torch.cuda.device_count())
        name = torch.cuda.get_device_name(index)
        super().__init__(torch.device("cuda", index), f"torch on {name}")

        halves = [model for model in models if model.types["weights"] in HALF_TYPES]
        if halves:
            requirements.require_kernels_fit(halves, name, torch.cuda.get_device_capability(index))
        torch.cuda.empty_cache()  # what torch holds for reuse is free to us
        free_bytes = torch.cuda.mem_get_info(index)[0]
        requirements.require_memory(name, free_bytes, weight_bytes, buffer_bytes(models, cache))
        self._kernels = Kernels(kernel_library()) if halves else None
        self._graphs = TorchDevice(self._device)

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine:
        try:
            if self._kernels is None or model.types["weights"] not in HALF_TYPES:
                return super().open(bundle, model, pages)
            with self._graphs.current():
                decoder = load_decoder(bundle, model, self._device)
                forward = DecoderForward(decoder, model, self._graphs, self._kernels)
            return GraphEngine(self._graphs, self._kernels, model, pages, forward)
        except torch.OutOfMemoryError as error:
            raise requirements.refuse(
                f"the GPU ran out of memory for {model.name}", "free some of it"
            ) from error


def open_torch(
    models: Sequence[ModelEntry],
    weight_bytes: int,
    cache: CacheOptions,
    threads: int | None,
    gpu: int | None,
    cpu_only: bool,
) -> PlainBackend:
    if gpu is not None or (not cpu_only and torch.cuda.is_available()):
        return GpuBackend(models, weight_bytes, cache, gpu or 0)
    if threads is not None:
        torch.set_num_threads(threads)
    return PlainBackend(torch.device("cpu"), f"torch on the CPU, {torch.get_num_threads()} threads")


def load_decoder(bundle: Bundle, model: ModelEntry, device: torch.device) -> Decoder:
    """On the CPU, the mapped file stays the only copy of the weights."""
    weights = {}
    with warnings.catch_warnings(action="ignore"):  # that they are read-only
        for name, array in bundle.tensors(model).items():
            dtype = getattr(torch, model.tensors[name].dtype)
            weights[name] = torch.from_numpy(array).view(dtype).to(device)
    with torch.device("meta"):
        decoder = Decoder(Architecture(**model.architecture)).requires_grad_(False)
    decoder.load_state_dict(weights, assign=True)
    return decoder
