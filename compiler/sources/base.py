"""The interface through which the compiler reads a model, whichever kind of file it comes from."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.layer_specs import ConvSpec, DeltaSpec
from specc.models.rope import Config
from specc.runtime.errors import SpeccError
from specc.runtime.limits import HEAD_SIZE_STEP, MAX_HEAD_SIZE, PREFILL_CHUNK
from specc.runtime.store.recipe import Announce as Announce

ReadWeight = Callable[[str], Tensor]  # It takes the decoder's name for a weight, and gives fp32.


class Source(Hashable, Protocol):
    """A model to compile. Opening it is quick, so that refusals come before the slow parts."""

    name: str
    revision: str | None  # The commit, if the model is from the hub.
    # The weights' type: fp16, bf16 or fp32; int4 if our layout holds them exactly; or mxfp4 if the
    # experts have that type.
    stored_as: str

    @property
    def architecture(self) -> Architecture: ...

    def read_text_assets(self) -> TextAssets: ...

    def open_weights(self) -> ReadWeight: ...


def stated(source: Source) -> Architecture:
    """Returns the architecture as the config states it, where the weights need a download."""
    return getattr(source, "stated", None) or source.architecture


def is_in_4_bits(source: Source) -> bool:
    """Whether most of its layers' weights lie on 4-bit grids, with zero points or without."""
    return getattr(source, "is_in_4_bits", False)


@contextmanager
def refusing(source: str) -> Iterator[None]:
    """Turns a refusal of a model into an error that names its source."""
    try:
        yield
    except UnsupportedModelError as error:
        raise SpeccError(f"cannot compile {source}: {error}") from error


def stored_type(config: Config) -> str:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return {"float16": "fp16", "bfloat16": "bf16"}.get(str(dtype), "fp32")


def within_limits(architecture: Architecture) -> Architecture:
    head_sizes = [own.head_size for own in (architecture.attention, *architecture.attentions)]
    for mixer in (layer.mixer for layer in architecture.layers):
        if isinstance(mixer, DeltaSpec):
            head_sizes += [mixer.key_size, mixer.value_size]
        elif isinstance(mixer, ConvSpec) and (size := mixer.channels) % HEAD_SIZE_STEP:
            raise UnsupportedModelError(f"hidden size {size} is not a multiple of {HEAD_SIZE_STEP}")
    for size in head_sizes:
        if size % HEAD_SIZE_STEP or size > MAX_HEAD_SIZE:
            raise UnsupportedModelError(
                f"head size {size} is not a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}"
            )
    return architecture


def with_window_pool(architecture: Architecture) -> Architecture:
    """Gives sliding windows their own page pool, unless they are too long to free any page."""
    window = max(architecture.windows)
    frees = window + PREFILL_CHUNK < architecture.context_length
    return replace(architecture, pooled_window=window if frees else 0)
