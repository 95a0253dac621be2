"""Unpacks AWQ, GPTQ, FP8, MXFP4 and compressed-tensors checkpoints, a matrix at a time.

Only the weights are taken. Such a checkpoint's scales for activations and for the KV cache describe
a rounding that specc does not need to make.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from specc.compiler.sources.weights import Stored
from specc.models.architecture import UnsupportedModelError
from specc.runtime.errors import SpeccError

T = TypeVar("T")
Parts = Mapping[str, Tensor]  # One matrix's tensors, by the last word of their names.

_METHODS = ("awq", "gptq", "fp8", "mxfp4", "compressed-tensors")
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_SCALES = ("scales", "weight_scale", "weight_scale_inv")
_MXFP4_PARTS = ("weight_blocks", "weight_scales")
_PARTS = (
    *(*_SCALES, "weight", "qweight", "qzeros", "g_idx"),
    *("weight_packed", "weight_zero_point", "weight_shape", "weight_g_idx"),
    *_MXFP4_PARTS,
)
_UNUSED = (
    *("activation_scale", "kv_scale", "prob_scale"),
    *(f"{of}_{kind}" for of in ("input", "output", *"qkv") for kind in ("scale", "zero_point")),
)
_LAYOUTS = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2")}
_LAYOUT_FIELDS = ("checkpoint_format", "format", "version")  # Each library has its own name for it.
_GRID_FIELDS = ("bits", "group_size", "sym", "desc_act")
_INT4_BLOCK = 32
_MXFP4_CHUNK = 1 << 15  # This many blocks fit in the processor's cache.
# compressed-tensors may `ignore` these at no cost. specc's int4 leaves the output head, embeddings,
# routers and gates wide too, it reads no other modality, and an MTP head cannot change the output.
_NEVER_INT4 = re.compile(
    r"lm_head|embed_tokens|router|(mlp|moe)\\?\.gate\$?$|shared_expert_gate|in_proj_[ab]\b"
    r"|visual|vision|audio|multi_modal_projector|mtp"
)


class Quantisation:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Takes the `quantization_config`, which is empty for a plain checkpoint."""
        self._config = config
        self._method = method = config.get("quant_method")
        groups = (config.get("config_groups") or {}).values()
        schemes: list[Any] = [group.get("weights") or {} for group in groups] or [config]
        self._bits = {scheme.get("num_bits", scheme.get("bits")) for scheme in schemes}
        if config and method is None:
            raise UnsupportedModelError(
                f"a quantization_config with no quant_method, such as MLX's, is not implemented; "
                f"specc reads {', '.join(_METHODS)}"
            )
        layouts = {name: str(config[name]).lower() for name in _LAYOUT_FIELDS if config.get(name)}
        if method == "gptq":  # GPTQ's `version` is that of a library, not of a layout.
            layouts.pop("version", None)
        in_words, rules = method in _LAYOUTS, config.get("dynamic") or {}
        obstacles = {
            "quant_method": config and method not in _METHODS,
            "format": method == "compressed-tensors" and config.get("format") not in _FORMATS,
            "config_groups": len(self._bits) > 1,
            **{name: own not in _LAYOUTS[str(method)] for name, own in layouts.items() if in_words},
            "bits": in_words and not self._bits <= {4, 4 if method == "awq" else 8},
            "pack_dtype": not str(config.get("pack_dtype") or "int32").endswith("int32"),
            "backend": config.get("backend") == "llm-awq",
            "dynamic": any(_changes_grid(config, *rule) for rule in rules.items()),
            **{n: config.get(n) for n in ("transform_config", "rotation", "is_marlin_format")},
            "sparsity_config": (config.get("sparsity_config") or {}).get("format", "dense")
            != "dense",
        }
        for name in filter(obstacles.get, obstacles):
            raise UnsupportedModelError(
                f"{name}={config.get(name)!r:.80} in quantization_config is not implemented"
            )
        self._schemes = schemes
        self._first_gptq = method == "gptq" and "gptq_v2" not in layouts.values()
        # int4 would round the matrices that the publisher took care to leave out.
        ignored = (part for entry in config.get("ignore") or () for part in entry.split("|"))
        leaves_out = any(pattern.startswith("-:") for pattern in rules)
        leaves_out |= not all(map(_NEVER_INT4.search, ignored))
        self.is_in_4_bits = self._bits == {4} and all(map(_has_whole_grids, schemes))
        is_symmetric = all(own.get("symmetric", own.get("sym", False)) for own in schemes)
        fits_int4 = self.is_in_4_bits and is_symmetric and not leaves_out
        # It is the source's `stored_as`, if specc has a layout that keeps these weights.
        self.kept_as = "mxfp4" if method == "mxfp4" else "int4" if fits_int4 else None

    def unpacked(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        plain, matrices = self._sorted_out(stored)
        for module, parts in matrices.items():
            if self._method == "mxfp4":
                plain[f"{module}.weight"] = _from_mxfp4(module, parts)
                continue
            load = partial(self._load, module, parts)
            plain[f"{module}.weight"] = Stored(module, self._shape(module, parts), True, load)
        return plain

    def unpacked_names(self, names: Mapping[str, str]) -> dict[str, str]:
        """Does what `unpacked` does, where only the tensors' names are known."""
        plain, matrices = self._sorted_out(names)
        return plain | {f"{module}.weight": module for module in matrices}

    def _sorted_out(self, stored: Mapping[str, T]) -> tuple[dict[str, T], dict[str, dict[str, T]]]:
        """Separates the plain tensors from the parts of each quantised matrix."""
        if not self._method:
            return dict(stored), {}
        plain = {name: t for name, t in stored.items() if name.rpartition(".")[2] not in _UNUSED}
        matrices = {}
        for module, _, kind in (name.rpartition(".") for name in stored):
            if kind in (_MXFP4_PARTS[1:] if self._method == "mxfp4" else _SCALES):
                names = {part: f"{module}.{part}" for part in _PARTS}
                matrices[module] = {part: plain.pop(n) for part, n in names.items() if n in plain}
        return plain, matrices

    def _shape(self, module: str, parts: Mapping[str, Stored]) -> list[int]:
        match parts:
            case {"weight_shape": shape}:
                return list(shape.load().tolist())
            case {"weight": weight}:
                return weight.shape
            case {"qweight": Stored(shape=[rows, _]), "scales": Stored(shape=[_, outputs])}:
                return [outputs, rows if self._method == "awq" else rows * 32 // min(self._bits)]
        raise SpeccError(f"{module} has scales, but no weights that fit them; download it again")

    def _load(self, module: str, stored: Mapping[str, Stored]) -> Tensor:
        parts = {name: tensor.load() for name, tensor in stored.items()}
        try:
            if not all(parts[name].is_floating_point() for name in _SCALES if name in parts):
                raise ValueError("its scales are integers")
            if "qweight" in parts:
                return self._from_words(parts)
            return self._from_scaled(parts)
        except (KeyError, RuntimeError, ValueError, IndexError) as error:
            raise SpeccError(
                f"the parts of {module} do not fit its quantization_config ({error!r:.200})"
            ) from error

    def _from_words(self, parts: Parts) -> Tensor:
        """AWQ and GPTQ store [inputs, outputs], and pack along the outputs and along the inputs."""
        bits, scales = min(self._bits), parts["scales"].float()
        zeros = _unpack(parts["qzeros"], bits, dim=1)
        if self._method == "awq":
            from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

            levels = _unpack(parts["qweight"], bits, dim=1)
            levels, zeros = AutoAWQConverter.reverse_awq_order(levels, zeros, bits)
        else:
            levels = _unpack(parts["qweight"], bits, dim=0)
        # GPTQ's first format stores each zero point less one. Qwen3.5's files claim that format
        # but do not follow it, which shows because a symmetric grid's are all in the middle.
        is_centred = self._config.get("sym", True) and not zeros.any()
        if self._first_gptq and not is_centred:
            zeros = (zeros + 1 + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        size = self._config.get("group_size", -1)
        groups = parts.get(
            "g_idx", torch.arange(len(levels)) // (size if size > 0 else len(levels))
        )
        return ((levels - zeros[groups.long()]) * scales[groups.long()]).T

    def _from_scaled(self, parts: Parts) -> Tensor:
        """Dequantises a matrix with a scale for the whole, or for each row, group or block."""
        scales = parts.get("weight_scale", parts.get("weight_scale_inv", torch.ones(0))).float()
        scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
        zeros = parts.get("weight_zero_point", torch.zeros_like(scales))
        if "weight_packed" in parts:
            bits, (outputs, inputs) = min(self._bits), parts["weight_shape"].tolist()
            levels = _unpack(parts["weight_packed"], bits, dim=1)[:, :inputs].float()
            if zeros.dtype == torch.int32:
                zeros = _unpack(zeros, bits, dim=0)[:outputs]
        else:
            levels = parts["weight"].float()
        sizes = self._block_size(levels.shape, scales.shape)
        rows, columns = (torch.arange(n) // k for n, k in zip(levels.shape, sizes, strict=True))
        columns = parts.get("weight_g_idx", columns).long()
        zeros = zeros.float().reshape(scales.shape)
        return (levels - zeros[rows][:, columns]) * scales[rows][:, columns]

    def _block_size(self, matrix: Sequence[int], scales: Sequence[int]) -> Sequence[int]:
        """Returns the block that shares a scale. A stated size wins, as one may be partial."""
        stated = [self._config.get("weight_block_size")]
        stated += [scheme.get("block_structure") for scheme in self._schemes]
        stated += [
            [1, scheme["group_size"]] for scheme in self._schemes if scheme.get("group_size")
        ]
        even = [max(n // max(k, 1), 1) for n, k in zip(matrix, scales, strict=True)]
        for size in filter(None, [*stated, even]):
            if [-(-n // k) for n, k in zip(matrix, size, strict=True)] == [*scales]:
                return list(size)
        raise ValueError(f"{[*scales]} scales do not fit a matrix of {[*matrix]}")


def _from_mxfp4(module: str, parts: Mapping[str, Stored]) -> Stored:
    """Returns a stack of experts as transformers has it unquantised: [experts, inputs, outputs]."""

    def load() -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = (parts[name].load() for name in _MXFP4_PARTS)
        return convert_moe_packed_tensors(blocks, scales, rows_per_chunk=_MXFP4_CHUNK)

    match [parts[name].shape for name in _MXFP4_PARTS if name in parts]:
        case [[experts, outputs, blocks, 16], scales] if scales == [experts, outputs, blocks]:
            return Stored(module, [experts, blocks * _INT4_BLOCK, outputs], True, load)
    raise SpeccError(f"{module} has scales, but no blocks that fit them; download it again")


def _changes_grid(config: Mapping[str, Any], pattern: str, changes: object) -> bool:
    """Returns whether a rule in GPTQ's `dynamic` gives some matrices another grid or layout."""
    if pattern.startswith("-:") or not isinstance(changes, dict):
        return False
    layout = {*changes} & {"pack_dtype", *_LAYOUT_FIELDS, *_GRID_FIELDS}
    return any(changes[name] != config.get(name) for name in layout)


def _has_whole_grids(scheme: Mapping[str, Any]) -> bool:
    """Returns whether a scheme has even levels, and groups of a multiple of 32 inputs in order."""
    size = scheme.get("group_size") or -1
    is_reordered = scheme.get("desc_act") or scheme.get("actorder") in ("group", "dynamic", True)
    is_integer = scheme.get("type", "int") == "int"
    has_whole_blocks = size < 0 or size % _INT4_BLOCK == 0
    return bool(is_integer and has_whole_blocks and not is_reordered)


def _unpack(words: Tensor, bits: int, dim: int) -> Tensor:
    """Unpacks 32-bit words into integers, less half of their range."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = [size * 32 // bits if axis == dim else size for axis, size in enumerate(words.shape)]
    levels: Tensor = unpack_from_int32(words, bits, torch.Size(shape), dim)
    return levels.short()
