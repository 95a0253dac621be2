"""Matrices in int8 or int4, as the GPU back ends store them. docs/bundle.md has the layout."""

from collections.abc import Container, Mapping
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCK = 32  # This many weights of a row share a scale.
PARTS = ("integers", "scales", "input_scales")


class QuantisedMatrix(nn.Module):
    """Stands in for a matrix or a table. Plain torch widens it again at each use, which is slow."""

    integers: Tensor
    scales: Tensor
    input_scales: Tensor | None

    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        for part, key in zip_longest(PARTS, part_names(name, tensors)):
            self.register_buffer(part, tensors[key] if key else None, persistent=False)
        self.shape = (*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK)
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        bits = 32 * self.integers.shape[-1] // self.shape[-1]
        shifts = _shifts(bits).to(self.integers.device)
        levels = (self.integers.unsqueeze(-1) >> shifts & 2**bits - 1) - 2 ** (bits - 1)
        blocks = levels.view(*self.scales.shape, BLOCK).to(self.scales.dtype)
        weight: Tensor = (blocks * self.scales.unsqueeze(-1)).view(self.shape)
        return weight if self.input_scales is None else weight * self.input_scales

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight, self.bias)


def part_names(matrix: str, stored: Container[str]) -> list[str]:
    """Names a matrix's tensors. An up projection reads its gate's input, with the gate's scales."""
    scalers = (f"{matrix.removesuffix('up')}gate.input_scales", f"{matrix}.input_scales")
    return [f"{matrix}.integers", f"{matrix}.scales", *[n for n in scalers if n in stored][:1]]


def packed(levels: Tensor, bits: int) -> Tensor:
    """Packs signed levels [rows, inputs] into words of 32 bits."""
    unsigned = levels.int().view(len(levels), -1, 32 // bits) + 2 ** (bits - 1)
    words: Tensor = (unsigned << _shifts(bits)).sum(-1, dtype=torch.int32)
    return words


def use_quantised(decoder: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replaces each of the decoder's matrices that has integers among these tensors."""
    for name in (key.removesuffix(".integers") for key in tensors if key.endswith(".integers")):
        bias = getattr(decoder.get_submodule(name), "bias", None)
        decoder.set_submodule(name, QuantisedMatrix(tensors, name, bias))


def _shifts(bits: int) -> Tensor:
    """A word's even inputs lie in its low half, and its odd ones in its high half."""
    inputs = torch.arange(32 // bits, dtype=torch.int32)
    return inputs // 2 * bits + inputs % 2 * 16
