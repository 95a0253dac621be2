"""The weight layouts that the CPU kernels read. docs/bundle.md specifies them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from specc.compiler.lowering.fp4 import fp4_codes
from specc.compiler.lowering.grids import TOP_LEVEL, fitted_grids, own_grids
from specc.models.quantised import BLOCK

# A panel has 16 outputs. Inputs are padded to whole groups, and a *span* of them shares a scale.
PANEL, GROUP, WIDE_SPAN = 16, 64, 256
_PANELS_PER_TASK = 4

# With activations within 136, half a block's dot product fits in 16 bits. Rounding adds up to 2.
_HALF_BLOCK_NORM = 240 - 2
_INT4_EXTREME_LEVELS = (-7.0, -7.5, -8.0, -8.5, -9.0)  # The one with the least error is kept.
_STEP_BITS = 6  # A grid is 16 bits: its step, and above that its base.
_LARGEST_STEP, _LARGEST_BASE = 2**_STEP_BITS - 1, 2 ** (16 - _STEP_BITS) - 1
_CHUNK_ELEMENTS = 1 << 19  # A chunk fits in the processor's cache.


class Balance(NamedTuple):
    """How each column of a matrix is scaled before it is quantised."""

    gains: Tensor  # A column is multiplied by its gain, and its input is divided by it.
    importance: Tensor  # It weights the squared error of a stored column.


@dataclass(frozen=True)
class Part:
    """One of the tensors that hold a packed matrix."""

    dtype: type[np.generic]
    inputs_per_row: int
    row_size: int

    def shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return outputs // PANEL, -(-inputs // self.inputs_per_row), self.row_size


@dataclass(frozen=True)
class Layout:
    tag: str
    parts: dict[str, Part]
    pack_panels: Callable[..., Sequence[Tensor]]  # It takes [panels, PANEL, inputs].

    def pack(self, halves: Sequence[NDArray[np.float32]]) -> dict[str, NDArray[Any]]:
        """Packs one [outputs, inputs] matrix, or a gate matrix followed by its up matrix."""
        rows, columns = halves[0].shape
        outputs, inputs = padded_shape(rows, columns, len(halves))
        packed = {n: np.empty(p.shape(outputs, inputs), p.dtype) for n, p in self.parts.items()}
        half_outputs = outputs // len(halves)
        step = max(_CHUNK_ELEMENTS // inputs // PANEL, 1) * PANEL
        for index, half in enumerate(halves):
            for start in range(0, half_outputs, step):
                chunk = np.zeros((min(step, half_outputs - start), inputs), np.float32)
                real = half[start : start + step]
                chunk[: len(real), :columns] = real
                if not np.isfinite(chunk).all():
                    raise ValueError("it holds NaN or infinity")
                first = (index * half_outputs + start) // PANEL
                parts = self.pack_panels(torch.from_numpy(chunk).view(-1, PANEL, inputs))
                for whole, part in zip(packed.values(), parts, strict=True):
                    whole[first : first + len(part)] = part.reshape(-1, *whole.shape[1:]).numpy()
        return packed


def padded_shape(outputs: int, inputs: int, halves: int) -> tuple[int, int]:
    unit = PANEL * _PANELS_PER_TASK // halves
    return halves * (outputs + -outputs % unit), inputs + -inputs % GROUP


def balanced(layout: Layout, balance: Balance) -> Layout:
    return replace(layout, pack_panels=partial(layout.pack_panels, balance=balance))


def half_norms(spans: Tensor) -> Tensor:
    """A half of a block is the first, or the second, pair of each of its quads."""
    inputs = torch.arange(size := spans.shape[-1])
    in_half = (inputs // BLOCK * 2 + inputs // 2 % 2) == torch.arange(2 * size // BLOCK)[:, None]
    return (spans.square() @ in_half.T.float()).sqrt()


def _in_spans(panels: Tensor, balance: Balance | None, span: int) -> Tensor:
    """Applies the gains, and pads the last span with zeros."""
    inputs = panels.shape[2]
    padded = functional.pad(panels * _padded(balance, inputs).gains, (0, -inputs % span))
    return padded.view(len(panels), PANEL, -1, span)


def _padded(balance: Balance | None, inputs: int) -> Balance:
    gains, importance = torch.ones(2, inputs)
    if balance:
        gains[: len(balance.gains)], importance[: len(balance.gains)] = balance
    return Balance(gains, importance)


def _pack_fp32(panels: Tensor) -> list[Tensor]:
    return [panels.transpose(1, 2)]


def _pack_int8(panels: Tensor, span: int, balance: Balance | None = None) -> list[Tensor]:
    spans = _in_spans(panels, balance, span)
    norms = half_norms(spans).amax(-1)
    scales = _rounded_up(torch.maximum(spans.abs().amax(-1) / 127, norms / _HALF_BLOCK_NORM))
    values = (spans / scales.float().unsqueeze(-1)).round_().add_(128).to(torch.uint8)
    return [_by_quads(values.flatten(2)[..., : panels.shape[2]]), scales.transpose(1, 2)]


def _pack_grids(panels: Tensor, run: int, balance: Balance | None = None) -> list[Tensor]:
    """Without a balance, weights that lie on grids already keep their integers."""
    runs = torch.unflatten(_in_spans(panels, balance, WIDE_SPAN), -1, (-1, run))
    importance = _padded(balance, runs[0, 0].numel()).importance.view_as(runs[0, 0])
    steps, middles = fitted_grids(runs, importance)
    if balance is None:
        own_steps, own_middles, holds = own_grids(runs)
        steps, middles = own_steps.where(holds, steps), own_middles.where(holds, middles)
    bases = steps * TOP_LEVEL / 2 - middles
    least = torch.maximum(steps / _LARGEST_STEP, bases / _LARGEST_BASE)
    scales = _rounded_up(least.amax(-2, keepdim=True))
    steps = (steps / scales).round_().clamp_(1, _LARGEST_STEP)
    bases = (steps * TOP_LEVEL / 2 - middles / scales).round_().clamp_(0, _LARGEST_BASE)
    levels = (runs / scales).add_(bases).div_(steps).round_().clamp_(0, TOP_LEVEL)
    blocks = levels.view(len(panels), PANEL, -1, BLOCK)[:, :, : panels.shape[2] // BLOCK]
    grids = (steps.int() | bases.int() << _STEP_BITS).short().view(*runs.shape[:3], -1, 2)
    parts = scales.view(torch.int16).flatten(2).transpose(1, 2), grids.permute(0, 2, 3, 1, 4)
    return [_nibbles(blocks), torch.cat([part.flatten(2) for part in parts], 2).view(torch.uint16)]


def _pack_int4(panels: Tensor, balance: Balance | None = None) -> list[Tensor]:
    gains, importance = _padded(balance, panels.shape[2])
    blocks = (panels * gains).view(len(panels), PANEL, -1, BLOCK)
    scales = _finite(int4_block_scales(blocks, importance if balance else None).half())
    return [
        _nibbles(int4_levels(blocks, scales.float()).add_(8)),
        scales.squeeze(-1).transpose(1, 2),
    ]


def _pack_fp4(panels: Tensor) -> list[Tensor]:
    """The kernels double each float to make it whole, so the scales are halved."""
    codes, scales = fp4_codes(panels.view(len(panels), PANEL, -1, BLOCK))
    return [_nibbles(codes), _finite((scales / 2).half()).squeeze(-1).transpose(1, 2)]


def int4_block_scales(blocks: Tensor, importance: Tensor | None) -> Tensor:
    """Without an importance for each input, weights that fit 16 levels already keep them."""
    # A scale has a sign, so that the block's extreme weight gets the longer side of -8..7.
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    if importance is None:
        return _with_exact_scales(blocks, extreme, _fitted_scales(blocks, extreme, torch.ones(())))
    return _fitted_scales(blocks, extreme, importance.view(-1, BLOCK))


def _fitted_scales(blocks: Tensor, extreme: Tensor, importance: Tensor) -> Tensor:
    """Tries a few scales that put `extreme` near the level -8, and returns each block's best."""
    scales, most_explained = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for extreme_level in _INT4_EXTREME_LEVELS:
        levels = int4_levels(blocks, extreme / extreme_level)
        weighted = levels * importance
        overlap = (weighted * blocks).sum(-1, True)
        fitted = overlap / (weighted * levels).sum(-1, True)  # A block of zeros gives NaN.
        better = overlap * fitted > most_explained
        scales = torch.where(better, fitted, scales)
        most_explained = torch.where(better, overlap * fitted, most_explained)
    return scales


def _with_exact_scales(blocks: Tensor, extreme: Tensor, scales: Tensor) -> Tensor:
    """A block that was quantised to 16 levels before gets the scale that gives them back."""
    for level in range(-1, -9, -1):
        tried = extreme / level
        errors = (int4_levels(blocks, tried) * tried - blocks).abs().amax(-1, keepdim=True)
        scales = torch.where(errors <= extreme.abs() * 1e-6, tried, scales)
    return scales


def int4_levels(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks / torch.where(scales == 0, 1, scales)).round_().clamp_(-8, 7)


def _nibbles(blocks: Tensor) -> Tensor:
    low, high = blocks.to(torch.uint8).chunk(2, -1)
    return _by_quads(low | high << 4)


def _by_quads(values: Tensor) -> Tensor:
    """Reorders bytes from [panels, PANEL, ...] to [panels, quads, PANEL * 4]."""
    return values.flatten(2).view(torch.int32).transpose(1, 2).contiguous().view(torch.uint8)


def _rounded_up(exact: Tensor) -> Tensor:
    """Returns fp16 scales that are above 0, and not below the exact ones."""
    scales = exact.half()
    rounded_down = (scales < exact) | (scales == 0)
    return _finite((scales.view(torch.int16) + rounded_down).view(torch.float16))


def _finite(scales: Tensor) -> Tensor:
    if not scales.isfinite().all():
        raise ValueError("its values are too large for fp16 scales")
    return scales


_NIBBLES, _BYTES = (Part(np.uint8, BLOCK, BLOCK * PANEL * bits // 8) for bits in (4, 8))
_IN_BLOCKS = {"values": _NIBBLES, "scales": Part(np.float16, BLOCK, PANEL)}


def _with_grids(run: int) -> Layout:
    parts = {
        "values": _NIBBLES,
        "scales": Part(np.uint16, WIDE_SPAN, (1 + WIDE_SPAN // run) * PANEL),
    }
    return Layout(f"int4-p16-g{WIDE_SPAN}-s{run}", parts, partial(_pack_grids, run=run))


def _in_bytes(tag: str, span: int) -> Layout:
    parts = {"values": _BYTES, "scales": Part(np.float16, span, PANEL)}
    return Layout(tag, parts, partial(_pack_int8, span=span))


# A type's own name is that of its narrow layout.
LAYOUTS = {
    "int4": Layout("int4-p16-g32", _IN_BLOCKS, _pack_int4),
    "mxfp4": Layout("mxfp4-p16-g32", _IN_BLOCKS, _pack_fp4),
    "int4-wide": _with_grids(GROUP),
    "int4-fine": _with_grids(BLOCK),
    "int8": _in_bytes("int8-p16-g64-a64", GROUP),
    "int8-wide": _in_bytes("int8-p16-g256", WIDE_SPAN),
    "fp32": Layout("fp32-p16", {"values": Part(np.float32, BLOCK, BLOCK * PANEL)}, _pack_fp32),
}
