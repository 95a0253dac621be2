"""What the compiler asks of a model, whichever kind of file it comes from."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.layer_specs import ConvSpec, DeltaSpec
from specc.models.rope import Config
from specc.runtime.limits import HEAD_SIZE_STEP, MAX_HEAD_SIZE, PREFILL_CHUNK
from specc.runtime.store.recipe import Announce as Announce

ReadWeight = Callable[[str], Tensor]  # in fp32, by the decoder's name for it


class Source(Hashable, Protocol):
    """Opening one is quick, so that every refusal can come before the slow parts."""

    name: str
    revision: str | None  # the commit, for a model from the hub
    stored_as: str  # its weights' type: fp16, bf16, fp32, or int4 if our layout holds them exactly

    @property
    def architecture(self) -> Architecture: ...

    def read_text_assets(self) -> TextAssets: ...

    def open_weights(self) -> ReadWeight: ...


def stored_type(config: Config) -> str:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return {"float16": "fp16", "bfloat16": "bf16"}.get(str(dtype), "fp32")


def within_limits(architecture: Architecture) -> Architecture:
    for mixer in (architecture.attention, *(layer.mixer for layer in architecture.layers)):
        if isinstance(mixer, ConvSpec):
            if (size := mixer.channels) % HEAD_SIZE_STEP:
                raise UnsupportedModelError(
                    f"hidden size {size} is not a multiple of {HEAD_SIZE_STEP}"
                )
            continue
        sizes = (
            [mixer.key_size, mixer.value_size]
            if isinstance(mixer, DeltaSpec)
            else [mixer.head_size]
        )
        for size in sizes:
            if size % HEAD_SIZE_STEP or size > MAX_HEAD_SIZE:
                raise UnsupportedModelError(
                    f"head size {size} is not a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}"
                )
    return architecture


def with_window_pool(architecture: Architecture) -> Architecture:
    """Unless the window spans so much of the context that no page would be freed."""
    window = max(architecture.windows)
    frees = window + PREFILL_CHUNK < architecture.context_length
    return replace(architecture, pooled_window=window if frees else 0)
