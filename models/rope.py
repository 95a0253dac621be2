"""Rotary position embeddings, as a table of each position's cosines and then its sines.

They are a table because a vectorised cosine may round a row differently by its place in the call.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specc.models.architecture import Architecture, UnsupportedModelError

Config = Mapping[str, Any]

_COMMON = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_COMMON |= {"factor", "original_max_position_embeddings"}
_COMMON |= {"mrope_section", "mrope_interleaved"}  # For text, M-RoPE is the same as plain RoPE.
_PARAMETERS: dict[str, set[str]] = {
    "default": set(),
    "dynamic": set(),
    "linear": set(),
    "proportional": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
    "yarn": {
        *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
        *("llama_4_scaling_beta", "max_position_embeddings"),
    },
    "divided": {"divisors"},  # A GGUF file stores llama3's scaling in this way.
}


@dataclass(frozen=True)
class Rope:
    theta: float
    frequencies: Tensor
    context_length: int
    gain: float = 1.0

    def table(self, positions: int | None = None) -> Tensor:
        angles = torch.outer(
            torch.arange(positions or self.context_length).float(), self.frequencies
        )
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain


NO_ROPE_WIDTH = 16  # A model without RoPE still has a table, so that should be narrow.


def no_rope(rotary_width: int, context_length: int) -> Rope:
    """Returns a RoPE that rotates nothing, since every angle is 0."""
    return Rope(0, torch.zeros(rotary_width // 2), context_length)


def unrotated_table(architecture: Architecture) -> Tensor:
    return no_rope(architecture.rotary_width, architecture.context_length).table()


def read_rope(config: Config, head_size: int) -> Rope:
    """Reads a config's RoPE. If its scaling changes past some length, the context ends there."""
    # transformers 4 writes rope_theta and rope_scaling; transformers 5 writes rope_parameters.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in _PARAMETERS:
        raise UnsupportedModelError(f"rope scaling {kind!r} is not implemented")
    if unknown := sorted(given.keys() - _COMMON - _PARAMETERS[kind]):
        raise UnsupportedModelError(f"{unknown[0]} in rope scaling {kind!r} is not implemented")

    context = config["max_position_embeddings"]
    name = "original_max_position_embeddings"
    trained: Any = config.get(name) or given.get(name, context)
    theta: Any = given.get("rope_theta", config.get("rope_theta", 10_000.0))
    if not theta > 0:
        raise UnsupportedModelError(f"rope_theta must be positive, not {theta!r}")
    share: Any = given.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    size = head_size if kind == "proportional" else int(head_size * share)
    periods = theta ** (torch.arange(0, size, 2) / size)
    frequencies = 1.0 / periods

    if kind == "linear":
        frequencies /= given["factor"]
    elif kind == "proportional":  # It has a whole head's waves, and leaves the slow ones still.
        frequencies /= given.get("factor", 1)
        frequencies[int(share * size // 2) :] = 0
    elif kind == "llama3":  # It stretches slow waves, keeps fast ones and blends the rest.
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = ((trained * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / given["factor"] + kept * frequencies
    elif kind == "divided":
        frequencies /= torch.tensor(given["divisors"])
    elif kind == "yarn":
        frequencies, gain = _yarn(
            given, frequencies, theta, trained, given["factor"] or context / trained
        )
        # Past its trained length, such a model scales its queries by their position.
        context = min(trained, context) if given.get("llama_4_scaling_beta") else context
        return Rope(theta, frequencies, context, gain)
    elif kind == "longrope":
        stretch = max(given.get("factor") or context / trained, 1)
        gain = given.get("attention_factor") or math.sqrt(1 + math.log(stretch, trained))
        if len(given["short_factor"]) != len(periods):
            raise UnsupportedModelError(f"short_factor must hold {len(periods)} numbers")
        frequencies = 1.0 / (torch.tensor(given["short_factor"]) * periods)
        return Rope(theta, frequencies, min(trained, context), gain)
    return Rope(theta, frequencies, context)


def read_rope_of_layers(config: Config, layer_type: str, head_size: int) -> Rope:
    """Reads one entry of a `rope_parameters` that has one for each type of layer."""
    given = dict(config["rope_parameters"][layer_type])
    share = given.pop("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    if given.get("rope_type") == "proportional":
        given["partial_rotary_factor"] = share
    context = config["max_position_embeddings"]
    return read_rope({"rope_parameters": given, "max_position_embeddings": context}, head_size)


def _yarn(
    given: Config, frequencies: Tensor, theta: float, trained: int, stretch: float
) -> tuple[Tensor, float]:
    """Returns YaRN's frequencies and gain. It keeps fast waves, and stretches slow ones."""
    size = 2 * len(frequencies)

    def wave_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / times / math.tau, theta)

    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    fast = wave_that_turns(given.get("beta_fast") or 32)
    slow = wave_that_turns(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    stretched = ((torch.arange(size // 2) - fast) / (slow - fast or 0.001)).clamp(0, 1)
    over, under = given.get("mscale"), given.get("mscale_all_dim")
    gain = sharpening(over) / sharpening(under) if over and under else sharpening(1)
    blended = frequencies / stretch * stretched + frequencies * (1 - stretched)
    return blended, given.get("attention_factor") or gain
