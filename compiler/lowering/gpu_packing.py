"""Quantises a model's matrices for the CUDA kernels. Only the weights are rounded."""

from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.fp4 import fp4_codes
from specc.compiler.lowering.packing import int4_block_scales, int4_levels
from specc.compiler.sources.base import ReadWeight
from specc.models.decoder import UNROUNDED, Decoder
from specc.models.quantised import BLOCK, packed, use_quantised
from specc.runtime.errors import SpeccError

_CHUNK_ELEMENTS = 1 << 19  # A chunk fits in the processor's cache.
_NO_MATRICES = (*UNROUNDED, "positions", "conv")
_WORDS = {"int8": ("integers", 8), "int4": ("integers", 4), "mxfp4": ("fp4", 4)}


def quantise_modules(
    decoder: Decoder,
    weights: str,
    scaled: Container[str] = (),
    spared: Sequence[str] = (),
    layouts: Mapping[str, str] = {},
) -> dict[str, str]:
    """Puts empty quantised matrices into the decoder, and returns each one's layout.

    The `scaled` ones get scales for their inputs. One that is not whole blocks stays as it is.
    """
    kept = tuple(f".{name}.weight" for name in (*_NO_MATRICES, *spared))
    chosen: dict[str, str] = {}
    parts: dict[str, Tensor] = {}
    for key, weight in decoder.named_parameters():
        *outputs, inputs = weight.shape
        name, _, kind = key.rpartition(".")
        if kind != "weight" or not outputs or inputs % BLOCK or f".{key}".endswith(kept):
            continue
        # The embedding and the head lose too much in int4.
        chosen[name] = layout = layouts.get(key, weights if key.startswith("layers.") else "int8")
        part, bits = _WORDS[layout]
        parts[f"{name}.{part}"] = weight.new_empty(*outputs, inputs * bits // 32).int()
        parts[f"{name}.scales"] = weight.new_empty(*outputs, inputs // BLOCK)
        if name in scaled:
            parts[f"{name}.input_scales"] = weight.new_empty(inputs)
    use_quantised(decoder, parts)
    return chosen


class GpuPacker:
    """Puts quantised matrices into a decoder, and computes their parts as they are read."""

    def __init__(
        self,
        decoder: Decoder,
        weights: str,
        floats: torch.dtype,
        read: ReadWeight,
        calibration: Calibration,
    ) -> None:
        self._floats, self._read = floats, read
        self._balances = {n.removesuffix(".weight"): b for n, b in calibration.balances.items()}
        for gate in [name for name in self._balances if name.endswith(".gate")]:
            self._balances[f"{gate.removesuffix('gate')}up"] = self._balances[gate]
        # A head with huge inputs would multiply its rounding errors, so it stays as it is.
        spared = ("head" if decoder.head else "embedding",) if calibration.head_outliers else ()
        self._layouts = quantise_modules(
            decoder, weights, self._balances, spared, calibration.layouts
        )
        self._pack = lru_cache(maxsize=1)(self._pack_uncached)  # A matrix's parts are read in turn.

    def read(self, key: str) -> Tensor:
        name, _, part = key.rpartition(".")
        if name not in self._layouts or part == "bias":
            return self._read(key)
        return self._input_scales(name) if part == "input_scales" else self._pack(name)[part]

    def _input_scales(self, name: str) -> Tensor:
        return (1 / self._balances[name].gains).to(self._floats).float()

    def _pack_uncached(self, name: str) -> dict[str, Tensor]:
        weight, layout = self._read(f"{name}.weight"), self._layouts[name]
        words, bits = _WORDS[layout]
        *outputs, inputs = weight.shape
        balance, packs, scales = self._balances.get(name), [], []
        input_scales = self._input_scales(name) if balance else None
        for chunk in weight.reshape(-1, inputs).split(max(_CHUNK_ELEMENTS // inputs, 1)):  # type: ignore[no-untyped-call]
            chunk = chunk if input_scales is None else chunk / input_scales
            blocks = chunk.reshape(len(chunk), -1, BLOCK)
            if layout == "mxfp4":
                codes, own = fp4_codes(blocks)
            elif bits == 4:
                own = int4_block_scales(blocks, balance.importance if balance else None)
            else:
                own = blocks.abs().amax(-1, keepdim=True) / 127
            own = own.to(self._floats).float()
            if not (own.isfinite().all() and blocks.isfinite().all()):
                raise SpeccError(
                    f"cannot pack {name}.weight, which is not finite; check the source"
                )
            if layout != "mxfp4":
                codes = (int4_levels if bits == 4 else _int8_levels)(blocks, own) + 2 ** (bits - 1)
            packs.append(packed(codes.flatten(1), bits))
            scales.append(own.squeeze(-1))
        parts = {words: packs, "scales": scales}
        return {part: torch.cat(chunks).view(*outputs, -1) for part, chunks in parts.items()}


def _int8_levels(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks / torch.where(scales == 0, 1, scales)).round_().clamp_(-127, 127)
