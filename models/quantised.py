"""Matrices in int8, int4 or FP4, as the GPU back ends store them. docs/bundle.md has the layout."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

BLOCK = 32  # This many weights of a row share a scale.
WORDS = ("integers", "fp4")  # A matrix has one of these two parts.
PARTS = (*WORDS, "scales", "input_scales")
FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6))


class QuantisedMatrix(nn.Module):
    """Stands in for a matrix or a table. Plain torch widens it again at each use, which is slow."""

    integers: Tensor | None
    fp4: Tensor | None
    scales: Tensor
    input_scales: Tensor | None

    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, bias: Tensor | None = None
    ) -> None:
        super().__init__()
        own = {key.rpartition(".")[2]: tensors[key] for key in part_names(name, tensors)}
        for part in PARTS:
            self.register_buffer(part, own.get(part), persistent=False)
        self.shape = (*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK)
        self.bias = bias

    @property
    def words(self) -> Tensor:
        return next(own for own in (self.integers, self.fp4) if own is not None)

    @property
    def weight(self) -> Tensor:
        bits, device = 32 * self.words.shape[-1] // self.shape[-1], self.words.device
        codes = self.words.unsqueeze(-1) >> _shifts(bits).to(device) & 2**bits - 1
        if self.fp4 is None:
            levels = codes - 2 ** (bits - 1)
        else:
            levels = self.scales.new_tensor(FP4_VALUES)[codes]
        blocks = levels.view(*self.scales.shape, BLOCK).to(self.scales.dtype)
        weight: Tensor = (blocks * self.scales.unsqueeze(-1)).view(self.shape)
        return weight if self.input_scales is None else weight * self.input_scales

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight, self.bias)


def part_names(matrix: str, stored: Container[str]) -> list[str]:
    """Names a matrix's tensors. An up projection reads its gate's input, with the gate's scales."""
    scalers = (f"{matrix.removesuffix('up')}gate.input_scales", f"{matrix}.input_scales")
    own = [name for part in (*WORDS, "scales") if (name := f"{matrix}.{part}") in stored]
    return own + [name for name in scalers if name in stored][:1]


def packed(codes: Tensor, bits: int) -> Tensor:
    """Packs unsigned codes [rows, inputs] into words of 32 bits."""
    unsigned = codes.int().view(len(codes), -1, 32 // bits)
    words: Tensor = (unsigned << _shifts(bits)).sum(-1, dtype=torch.int32)
    return words


def use_quantised(decoder: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Replaces each of the decoder's matrices that is quantised among these tensors."""
    for name, _, part in (key.rpartition(".") for key in tensors):
        if part not in WORDS:
            continue
        bias = getattr(decoder.get_submodule(name), "bias", None)
        decoder.set_submodule(name, QuantisedMatrix(tensors, name, bias))


def _shifts(bits: int) -> Tensor:
    """A word's even inputs lie in its low half, and its odd ones in its high half."""
    inputs = torch.arange(32 // bits, dtype=torch.int32)
    return inputs // 2 * bits + inputs % 2 * 16
