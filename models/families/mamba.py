"""How a checkpoint describes and stores a Mamba-2 layer, whichever family has it."""

import math

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import layer_of
from specc.models.layer_specs import ScanSpec
from specc.models.rope import Config

LAYER_TYPES = ("mamba", "linear_attention")
_IN_PROJECTION = ("output_gate", "qkv", "gates")
_UNLIMITED = [0, math.inf], [0, {"__float__": "Infinity"}]  # transformers has written both.


def require_unlimited_steps(config: Config) -> None:
    """transformers applies a limit to a prompt but not to an answer, so it has no one meaning."""
    if (limit := config.get("time_step_limit")) and [*limit] not in _UNLIMITED:
        raise UnsupportedModelError(f"time_step_limit={limit!r} is not implemented")


def mixer_modules(mixer: str) -> dict[str, str]:
    """Returns the names of a mixer's tensors within a layer."""
    return {
        **{f"recurrent.{part}": f"{mixer}.in_proj" for part in _IN_PROJECTION},
        "recurrent.conv": f"{mixer}.conv1d",
        "recurrent.scan.log_rate": f"{mixer}.A_log",
        "recurrent.scan.time_bias": f"{mixer}.dt_bias",
        "recurrent.scan.gain": f"{mixer}.norm.weight",
        "recurrent.scan.skip": f"{mixer}.D",
    }


def adapt(name: str, tensor: Tensor, architecture: Architecture) -> Tensor:
    """One matrix gives the gate, x, B, C and the time steps. Our operators take C, B and x."""
    if ".recurrent." not in name or ".scan." in name:
        return tensor
    spec = architecture.layers[layer_of(name)].mixer
    assert isinstance(spec, ScanSpec)
    if (module := name.split(".")[-2]) != "conv":
        parts = tensor.tensor_split([spec.width, spec.width + spec.conv.channels])
        tensor = parts[_IN_PROJECTION.index(module)]
    if module in ("qkv", "conv"):
        ends = [spec.width, spec.width + spec.key_heads * spec.key_size]
        tensor = torch.cat(tensor.tensor_split(ends)[::-1])
    return tensor.squeeze(1).T if name.endswith(".conv.weight") else tensor
