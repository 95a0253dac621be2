"""Checks the driver, the GPU and its memory, before a GPU back end begins any long work."""

import ctypes
from collections.abc import Sequence

from specc.models.architecture import Architecture
from specc.models.layer_specs import AttentionSpec, DeltaSpec
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import (
    CUDA_WIDTH_STEP,
    MAX_CUDA_DELTA_SIZE,
    MAX_CUDA_EXPERTS,
    MAX_CUDA_TAPS,
    MIN_COMPUTE_CAPABILITY,
    MIN_FP8_CAPABILITY,
)
from specc.runtime.system import CUDA_DRIVER

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def refuse(cause: str, remedy: str | None = None) -> SpeccError:
    """Makes the error for a GPU back end that cannot run. It always offers the CPU instead."""
    way_out = "compile with --backend onnxruntime to run on the CPU"
    return SpeccError(f"{cause}; {remedy}, or {way_out}" if remedy else f"{cause}; {way_out}")


def require_driver() -> None:
    try:
        status = ctypes.CDLL(CUDA_DRIVER).cuInit(0)
    except OSError as error:
        raise refuse(f"there is no NVIDIA driver ({CUDA_DRIVER})", "install one") from error
    if status == _NO_DEVICE:
        raise refuse("the NVIDIA driver finds no GPU", "check CUDA_VISIBLE_DEVICES")
    if status:
        raise refuse(f"the NVIDIA driver does not start (CUDA error {status})", "check nvidia-smi")


def has_gpu() -> bool:
    try:
        require_driver()
    except SpeccError:
        return False
    return True


def driver_version() -> str:
    """Returns the newest CUDA version that the driver can run."""
    version = ctypes.c_int()
    ctypes.CDLL(CUDA_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def require_gpu(index: int, count: int) -> None:
    if index >= count:
        raise refuse(f"there is no cuda:{index} among {count} GPUs", "choose another --device")


def needs_plain_torch(architecture: Architecture) -> str | None:
    """Names the part of a model that the CUDA engine cannot run, if there is one."""
    layers = architecture.layers
    for name, width in (
        ("a hidden size", architecture.hidden_size),
        ("a layer's own embedding", architecture.layer_input_size),
        ("a rank of hyper-connections", architecture.stream_rank),
        ("a latent size", architecture.experts.latent_size),
        *(("an MLP size", own.size) for each in layers for own in (each.mlp, each.experts) if own),
    ):
        if width % CUDA_WIDTH_STEP:
            return f"{name} of {width} (not a multiple of {CUDA_WIDTH_STEP})"
    for mixer in (layer.mixer for layer in layers):
        if not isinstance(mixer, AttentionSpec) and mixer.taps > MAX_CUDA_TAPS:
            return f"a convolution of {mixer.taps} taps (more than {MAX_CUDA_TAPS})"
        if isinstance(mixer, DeltaSpec) and (
            (size := max(mixer.key_size, mixer.value_size)) > MAX_CUDA_DELTA_SIZE
        ):
            return f"recurrent heads of {size} (more than {MAX_CUDA_DELTA_SIZE})"
    if (count := architecture.experts.count) > MAX_CUDA_EXPERTS:
        return f"{count} experts (more than {MAX_CUDA_EXPERTS})"
    return None


def require_kernels_fit(
    models: Sequence[ModelEntry], gpu: str, capability: tuple[int, int]
) -> None:
    for model in models:
        if part := needs_plain_torch(model.architecture):
            raise refuse(f"{model.name} has {part}, which the CUDA engine cannot run")
    least = {"the CUDA engine": MIN_COMPUTE_CAPABILITY}
    if any(model.types["weights"] == "fp8" for model in models):
        least["fp8"] = MIN_FP8_CAPABILITY
    for part, needed in least.items():
        if capability < needed:
            raise refuse(
                "{} has compute capability {}.{}, and {} needs {}.{}".format(
                    gpu, *capability, part, *needed
                )
            )


def require_memory(gpu: str, free_bytes: int, weight_bytes: int, buffer_bytes: int) -> None:
    if weight_bytes + buffer_bytes > free_bytes:
        raise refuse(
            f"{gpu} has {free_bytes / 1e9:.1f} GB free, but the weights need "
            f"{weight_bytes / 1e9:.1f} GB, and the cache and buffers {buffer_bytes / 1e9:.1f} GB",
            "free some of it, give a --memory-budget",
        )
