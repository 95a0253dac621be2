"""Chooses a bundle's back end and device, and imports only that back end."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest, ModelEntry
from specc.runtime.engines.base import Engine
from specc.runtime.engines.cpu.library import Cpu, checked_threads
from specc.runtime.engines.cuda.requirements import refuse, require_driver
from specc.runtime.engines.memory import MemoryPlan, Needs, plan_on_host
from specc.runtime.errors import SpeccError
from specc.runtime.extras import install_line
from specc.runtime.options import CacheOptions


class Backend(Protocol):
    description: str  # of what it runs on, for reports
    plan: MemoryPlan

    @property
    def cpu(self) -> Cpu | None:
        """Set if it runs on our CPU operators, which alone are exact to the bit."""

    def open(self, bundle: Bundle, model: ModelEntry, pages: int) -> Engine: ...


def needs_of(manifest: Manifest, models: Sequence[ModelEntry], cache: CacheOptions) -> Needs:
    sizes = {name: file.size for name, file in manifest.files.items()}
    weight_bytes = sum(sizes.get(model.weights, 0) for model in models)
    return Needs(models, weight_bytes, cache, tokenizer_bytes=sizes.get(manifest.text.tokenizer, 0))


def open_backend(
    name: str,
    needs: Needs,
    threads: int | None = None,
    device: str | None = None,
    shard_group: Any = None,
) -> Backend:
    """Raises unless the models can run there. Without a device, it takes a GPU if it can.

    `shard_group` holds the ranks among which the first model's layers are sharded.
    """
    checked_threads(threads)
    gpu = gpu_index(device)
    if name == "onnxruntime":
        if gpu is not None:
            raise SpeccError(
                "this bundle is for the CPU; for a GPU, compile with --backend tensorrt or torch"
            )
        from specc.runtime.engines.cpu.engine import OnnxRuntimeBackend

        return OnnxRuntimeBackend(Cpu(threads), plan_on_host(needs))

    try:
        if name == "torch":
            from specc.runtime.engines.torch.backend import open_torch

            return open_torch(needs, threads, gpu, device == "cpu", shard_group)
        if name == "tensorrt":
            if device == "cpu":
                raise refuse("the tensorrt back end needs a GPU")
            require_driver()
            from specc.runtime.engines.tensorrt.backend import TensorRtBackend

            return TensorRtBackend(needs, gpu or 0)
    except ImportError as error:
        remedy = f"install specc's [{name}] extra with {install_line(name)}"
        raise refuse(f"the {name} back end cannot start ({error})", remedy) from error
    raise SpeccError(f"this specc has no {name} back end; upgrade specc")


def gpu_index(device: str | None) -> int | None:
    if device is None or device == "cpu":
        return None
    if not (isinstance(device, str) and (found := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", device))):
        raise SpeccError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    return int(found[1] or 0)
