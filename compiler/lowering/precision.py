"""Chooses a model's number types from those of its back end, and lowers its graph to them."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.cpu import CpuOperators
from specc.compiler.lowering.fp8 import quantise_layers
from specc.compiler.lowering.gpu import TORCH_TYPES, PluginOperators
from specc.compiler.lowering.gpu_packing import GpuPacker
from specc.compiler.sources.base import ReadWeight, Source, is_in_4_bits
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_count
from specc.runtime.bundle.contract import StateSpec
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import CAPABILITIES
from specc.runtime.engines.torch.weights import empty_decoder
from specc.runtime.errors import SpeccError
from specc.runtime.limits import PAGE_SIZE

_FLOATS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}
INTEGERS = ("int8", "int4")  # On a GPU they run on specc's own matmul, so they are always exact.
_BITS = {"int4": 4.5, "int8": 8.5, "fp8": 8, "fp16": 16, "bf16": 16, "fp32": 32}  # Scales count.


def weight_bytes(architecture: Architecture, weights: str) -> int:
    """Estimates the size of a model's weights in a type, or returns 0 for an unknown type."""
    return int(parameter_count(architecture) * _BITS.get(weights, 0) / 8)


def require_types(
    backend: str, weights: str | None, draft_weights: str | None, kv: str | None, exact: bool
) -> None:
    own = CAPABILITIES[backend]
    for role, chosen in {"target": weights, "drafter": draft_weights}.items():
        if chosen not in (None, *own.weights):
            raise SpeccError(
                f"the {backend} back end has no {chosen} weights for a {role}; "
                f"use {' or '.join(own.weights)}"
            )
        if exact and backend != "onnxruntime" and chosen in ("fp8", "fp32"):
            raise SpeccError(f"--exact takes no {chosen} weights on a GPU; use 16, 8 or 4 bits")
    if kv not in (None, *own.kv):
        raise SpeccError(f"with the {backend} back end, --kv takes only {' or '.join(own.kv)}")


def default_weights(backend: str, source: Source, shunned: Collection[str] = ()) -> str:
    """The CPU always quantises. A GPU keeps the source's type, if the back end has it."""
    choices = CAPABILITIES[backend].weights
    own = "int4" if source.stored_as == "mxfp4" else source.stored_as
    if backend == "onnxruntime":
        return "int4" if own == "int4" or is_in_4_bits(source) else choices[0]
    return own if own in {*choices}.difference(shunned) else choices[0]


def types_for(backend: str, weights: str, kv: str | None = None) -> dict[str, str]:
    if weights in _FLOATS:
        return {"weights": weights, "activations": weights, "kv": kv or weights}
    activations = "int8" if backend == "onnxruntime" else "fp16"
    return {"weights": weights, "activations": activations, "kv": kv or "fp16"}


def reading(types: Mapping[str, str], target: Mapping[str, str]) -> dict[str, str]:
    """Returns an assistant's types. It reads the target's cache, on a GPU in the same floats."""
    if (floats := target["activations"]) not in ("fp16", "bf16"):
        return {**types, "kv": target["kv"]}
    weights = floats if types["weights"] in _FLOATS else types["weights"]
    return {"weights": weights, "activations": floats, "kv": target["kv"]}


def without_fp16(types: Mapping[str, str], named: Collection[str]) -> Mapping[str, str]:
    """Replaces fp16 by a type with fp32's range, unless it is among the types that were `named`."""
    if types["activations"] == "fp16":  # On a GPU, all floats have the same type.
        if types["weights"] == "fp16" and "weights" in named:
            return types
        return {key: "bf16" if kind == "fp16" else kind for key, kind in types.items()}
    return {**types, "kv": "fp32"} if types["kv"] == "fp16" and "kv" not in named else types


def lower(
    backend: str,
    entry: ModelEntry,
    read: ReadWeight,
    calibration: Calibration,
    widened: Collection[str] = (),
) -> ir.Model:
    """Returns an entry's graph for a back end. On the CPU, the `widened` matrices stay in fp32."""
    decoder, weights = empty_decoder(entry), entry.types["weights"]
    if backend == "onnxruntime":
        model = CpuOperators(decoder, entry, read, calibration, widened).trace()
    else:
        dtype = _FLOATS[entry.types["activations"]]
        if weights in INTEGERS:
            read = GpuPacker(decoder, weights, TORCH_TYPES[dtype], read, calibration).read
        to_fp8 = partial(quantise_layers, floats=dtype, calibration=calibration)
        model = PluginOperators(decoder, entry, read).lower(
            dtype, to_fp8 if weights == "fp8" else None
        )
    for value in (*model.graph.inputs, *model.graph.outputs):
        if isinstance(state := entry.contract.tensors.get(str(value.name)), StateSpec):
            value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(state.dtype)))
            fixed = {} if backend == "onnxruntime" else {"page_size": PAGE_SIZE}
            value.shape = ir.Shape([fixed.get(str(size), size) for size in state.shape])
    return model
