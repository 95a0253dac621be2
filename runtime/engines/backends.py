"""Chooses a bundle's back end and device, and imports only that back end."""

import os
import re
from collections.abc import Sequence
from typing import Protocol

from specc.runtime.bundle import Bundle
from specc.runtime.cache import UNSHARED, CacheOptions
from specc.runtime.engines.contract import Engine
from specc.runtime.engines.cpu import Cpu, checked_threads
from specc.runtime.engines.cuda.requirements import refuse, require_driver
from specc.runtime.errors import SpeccError
from specc.runtime.manifest import Manifest, ModelEntry


class Backend(Protocol):
    description: str  # of what it runs on, for reports

    @property
    def cpu(self) -> Cpu | None:
        """Set if it runs on our CPU operators, which alone are exact to the bit."""

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine: ...


def open_bundle(
    path: str | os.PathLike[str],
    threads: int | None = None,
    device: str | None = None,
    cache: CacheOptions = UNSHARED,
) -> tuple[Bundle, Backend]:
    """The back end comes first, so that its refusals need not wait for gigabytes of checksums."""
    manifest = Manifest.read(path)
    weights = {model.weights for model in manifest.models}
    weight_bytes = sum(file.size for name, file in manifest.files.items() if name in weights)
    backend = open_backend(manifest.backend, manifest.models, weight_bytes, threads, device, cache)
    return Bundle(path), backend


def open_backend(
    name: str,
    models: Sequence[ModelEntry],
    weight_bytes: int,
    threads: int | None = None,
    device: str | None = None,
    cache: CacheOptions = UNSHARED,
) -> Backend:
    """Raises unless these models can run there. Without a device, it takes a GPU if it can."""
    checked_threads(threads)
    gpu = gpu_index(device)
    if name == "onnxruntime":
        if gpu is not None:
            raise SpeccError(
                "this bundle is for the CPU; for a GPU, compile with --backend tensorrt or torch"
            )
        from specc.runtime.engines.onnxruntime import OnnxRuntimeBackend

        return OnnxRuntimeBackend(Cpu(threads))

    try:
        if name == "torch":
            from specc.runtime.engines.torch.backend import open_torch

            return open_torch(models, weight_bytes, cache, threads, gpu, cpu_only=device == "cpu")
        if name == "tensorrt":
            if device == "cpu":
                raise refuse("the tensorrt back end needs a GPU")
            require_driver()
            from specc.runtime.engines.tensorrt.backend import TensorRtBackend

            return TensorRtBackend(models, weight_bytes, cache, gpu or 0)
    except ImportError as error:
        raise refuse(
            f"the {name} back end cannot start ({error})", f"install specc's [{name}] extra"
        ) from error
    raise SpeccError(f"this specc has no {name} back end; upgrade specc")


def gpu_index(device: str | None) -> int | None:
    if device is None or device == "cpu":
        return None
    if not (isinstance(device, str) and (found := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device))):
        raise SpeccError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    return int(found[1] or 0)
