"""What a family must say: how its Hugging Face config and tensors map on to the decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.rope import Config

_ACTIVATIONS = {
    **{name: name for name in ("silu", "gelu", "relu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "swish": "silu",
}


def _unchanged(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    return tensor


@dataclass(frozen=True, kw_only=True)
class Family:
    model_class: str
    # The values that transformers gives to fields that a config leaves out.
    defaults: Config
    read: Callable[[Config], Architecture]
    # The only value that is implemented, for config fields that would change the arithmetic.
    fixed: Config = field(default_factory=dict)
    # Each decoder module, and the checkpoint's that are stacked to make it; {} is a layer's number.
    modules: Mapping[str, tuple[str, ...]]
    # Applied to the stack; it is given the decoder's name for the weight.
    adapt: Callable[[str, Tensor, Architecture], Tensor] = _unchanged
    # What the names may start with, and the endings of tensors that the decoder does not read.
    prefix: str = "model."
    redundant: tuple[str, ...] = ("rotary_emb.inv_freq", "lm_head.weight")

    def sources_of(self, weight: str) -> list[str]:
        module, _, kind = weight.rpartition(".")
        layer = module.split(".")[1] if module.startswith("layers.") else ""
        pattern = module.replace(layer, "{}", 1) if layer else module
        return [f"{name.format(layer)}.{kind}" for name in self.modules[pattern]]


def read_activation(config: Config, name: str) -> str:
    if config[name] not in _ACTIVATIONS:
        raise UnsupportedModelError(f"{name}={config[name]!r} is not implemented")
    return _ACTIVATIONS[config[name]]
