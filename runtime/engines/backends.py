"""Declares what each back end can run, and opens one without importing the others."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from specc.models.architecture import Architecture
from specc.models.operator_set import OperatorSet
from specc.runtime.bundle.files import Bundle
from specc.runtime.bundle.manifest import Manifest, ModelEntry
from specc.runtime.engines.base import Engine
from specc.runtime.engines.cpu.library import Cpu, checked_threads
from specc.runtime.engines.cuda.requirements import CUDA_OPERATORS, refuse, require_driver
from specc.runtime.engines.memory import MemoryPlan, Needs, plan_on_host
from specc.runtime.errors import SpeccError
from specc.runtime.extras import install_line
from specc.runtime.options import CacheOptions


class Capabilities(NamedTuple):
    """What a back end can run. The compiler checks a model's config against it."""

    operators: OperatorSet
    weights: Sequence[str]  # The first type is the default.
    kv: Sequence[str] = ()  # These are the choices of --kv.
    tensor_parallel: bool = False


# torch runs a model in plain operations if the CUDA engine cannot, so it has every operator.
CAPABILITIES = {
    "onnxruntime": Capabilities(OperatorSet(), ("int8", "int4", "fp32"), kv=("fp16", "int8")),
    "tensorrt": Capabilities(CUDA_OPERATORS, ("fp16", "bf16", "int4", "fp8")),
    "torch": Capabilities(OperatorSet(), ("fp16", "bf16", "fp32"), tensor_parallel=True),
}


def require_operators(backend: str, model: str, architecture: Architecture) -> None:
    if part := CAPABILITIES[backend].operators.unsupported(architecture):
        able = [n for n, own in CAPABILITIES.items() if not own.operators.unsupported(architecture)]
        raise SpeccError(
            f"{model} has {part}, which the {backend} back end cannot run; "
            f"use --backend {' or '.join(able)}"
        )


class Backend(Protocol):
    description: str  # It names the hardware, for reports.
    plan: MemoryPlan

    @property
    def cpu(self) -> Cpu | None:
        """The CPU, if the back end uses specc's CPU operators. Only those are exact to the bit."""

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
