"""Rotary position embeddings, as a table of each position's cosines and then its sines.

A table, because a vectorised cosine may round a row differently by its place in the call.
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
_PARAMETERS: dict[str, set[str]] = {
    "default": set(),
    "dynamic": set(),
    "linear": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
}


@dataclass(frozen=True)
class Rope:
    theta: float
    frequencies: Tensor
    context_length: int
    gain: float = 1.0

    def table(self) -> Tensor:
        angles = torch.outer(torch.arange(self.context_length).float(), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.gain


def unturned_table(architecture: Architecture) -> Tensor:
    """For a model without rope: every angle is 0."""
    still = torch.zeros(architecture.rotary_width // 2)
    return Rope(0, still, architecture.context_length).table()


def read_rope(config: Config, head_size: int) -> Rope:
    """A scaling that changes with the text's length is pinned: the context ends where it would."""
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
    size = int(head_size * share)
    periods = theta ** (torch.arange(0, size, 2) / size)
    frequencies = 1.0 / periods

    if kind == "linear":
        frequencies /= given["factor"]
    elif kind == "llama3":  # slow waves are stretched, fast ones kept, and those between blended
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = ((trained * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / given["factor"] + kept * frequencies
    elif kind == "longrope":
        stretch = max(given.get("factor") or context / trained, 1)
        gain = given.get("attention_factor") or math.sqrt(1 + math.log(stretch, trained))
        if len(given["short_factor"]) != len(periods):
            raise UnsupportedModelError(f"short_factor must hold {len(periods)} numbers")
        frequencies = 1.0 / (torch.tensor(given["short_factor"]) * periods)
        return Rope(theta, frequencies, min(trained, context), gain)
    return Rope(theta, frequencies, context)
