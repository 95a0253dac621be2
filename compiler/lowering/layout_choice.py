"""Chooses a matrix's layout. On the CPU a wide one is faster, and a narrow one bears outliers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from specc.compiler.lowering.fp4 import is_fp4
from specc.compiler.lowering.grids import is_on_grids
from specc.compiler.lowering.packing import GROUP, WIDE_SPAN, half_norms

_HALF_BLOCK_NORM = 136 - 2  # The kernels round a span of inputs to this, at most.
# A wide span may round its inputs with this relative error. Usual ones have about 0.015.
_TOLERATED_ERROR = {"int8": 0.025, "int4": 0.04}


@dataclass(frozen=True)
class LayoutRules:
    keeps_4_bits: bool  # Whether a matrix that has 4-bit weights already keeps them.
    narrow: str  # The type of the others, which is also the name of its narrow layout.
    on_cpu: bool = True  # A GPU has no grids and no wide layouts.

    def kept(self, matrices: Sequence[Tensor], are_experts: bool) -> str | None:
        if not self.keeps_4_bits:
            return None
        if are_experts and all(map(is_fp4, matrices)):
            return "mxfp4"
        return layout_on_grids(matrices) if self.on_cpu else None

    def chosen(self, inputs: Tensor) -> str:
        is_wide = self.on_cpu and bears_wide_spans(inputs, self.narrow)
        return f"{self.narrow}-wide" if is_wide else self.narrow


def layout_on_grids(matrices: Sequence[Tensor]) -> str | None:
    """Returns the layout that keeps these matrices' integers, if they are 4-bit ones already."""
    for layout, run in {"int4-wide": GROUP, "int4-fine": GROUP // 2}.items():
        if all(is_on_grids(matrix, run) for matrix in matrices):
            return layout
    return None


def bears_wide_spans(inputs: Tensor, weights: str) -> bool:
    """Estimates the error with which the kernels would round these rows."""
    if inputs.shape[1] < WIDE_SPAN:
        return False
    spans = functional.pad(inputs, (0, -inputs.shape[1] % WIDE_SPAN)).view(
        len(inputs), -1, WIDE_SPAN
    )
    steps = torch.maximum(half_norms(spans).amax(-1) / _HALF_BLOCK_NORM, spans.abs().amax(-1) / 127)
    # Each row counts alike, though the first token's is often huge.
    errors = (steps.square().mean(1) / 12 / inputs.square().mean(1)).nan_to_num(0).mean().sqrt()
    return bool(errors <= _TOLERATED_ERROR[weights])
