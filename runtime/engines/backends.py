"""Declares what each back end can run, and opens one without importing the others."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from specc.models.architecture import Architecture
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest, ModelEntry
from specc.runtime.engines.base import Engine
from specc.runtime.engines.cpu.library import Cpu, checked_threads
from specc.runtime.engines.cuda.requirements import needs_plain_torch, refuse, require_driver
from specc.runtime.engines.memory import MemoryPlan, Needs, plan_on_host
from specc.runtime.errors import SpeccError
from specc.runtime.extras import install_line
from specc.runtime.options import CacheOptions


class Capabilities(NamedTuple):
    """What a back end can run. Each has every operator, but the CUDA engine lacks a few sizes."""

    weights: Sequence[str]  # The first type is the default.
    kv: Sequence[str]  # These are the choices of --kv.
    tensor_parallel: bool = False


CAPABILITIES = {
    "onnxruntime": Capabilities(("int8", "int4", "fp32"), ("fp16", "int8")),
    "tensorrt": Capabilities(("fp16", "bf16", "int8", "int4", "fp8"), ("int8",)),
    "torch": Capabilities(("fp16", "bf16", "int8", "int4", "fp32"), ("int8",), True),
}


def require_sizes(backend: str, model: str, architecture: Architecture, exact: bool) -> None:
    """torch falls back to plain operations where the CUDA engine cannot run, but is not exact."""
    needs_engine = backend == "tensorrt" or (backend == "torch" and exact)
    if needs_engine and (part := needs_plain_torch(architecture)):
        raise refuse(
            f"{model} has {part}, which the CUDA engine cannot run",
            "use --backend torch with 16-bit weights and without --exact",
        )


class Backend(Protocol):
    description: str  # It names the hardware, for reports.
    plan: MemoryPlan

    @property
    def cpu(self) -> Cpu | None:
        """The CPU, if the back end uses specc's CPU operators."""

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
    """Opens a back end, or raises if the models cannot run on it. By default it takes a GPU.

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
