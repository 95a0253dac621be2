"""Chooses a model's number types from those of its back end, and lowers its graph to them."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from specc.compiler.graph.trace import OnnxOperators
from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.cpu import CpuOperators
from specc.compiler.lowering.gpu import lower_for_gpu
from specc.compiler.lowering.qdq import quantise_layers
from specc.compiler.sources.base import ReadWeight
from specc.models.architecture import Architecture
from specc.models.decoder import parameter_count
from specc.runtime.bundle.contract import FEATURES, StateSpec
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.backends import CAPABILITIES
from specc.runtime.engines.torch.weights import empty_decoder
from specc.runtime.errors import SpeccError
from specc.runtime.limits import PAGE_SIZE

_FLOATS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}
_BITS = {"int4": 4.5, "int8": 8.5, "fp8": 8, "fp16": 16, "bf16": 16, "fp32": 32}  # Scales count.


def weight_bytes(architecture: Architecture, weights: str) -> int:
    """Estimates the size of a model's weights in a type, or returns 0 for an unknown type."""
    return int(parameter_count(architecture) * _BITS.get(weights, 0) / 8)


def require_types(
    backend: str, weights: str | None, draft_weights: str | None, kv: str | None
) -> None:
    own = CAPABILITIES[backend]
    for role, chosen in {"target": weights, "drafter": draft_weights}.items():
        if chosen not in (None, *own.weights):
            raise SpeccError(
                f"the {backend} back end has no {chosen} weights for a {role}; "
                f"use {' or '.join(own.weights)}"
            )
    if kv not in (None, *own.kv):
        choices = " or ".join(CAPABILITIES["onnxruntime"].kv)
        raise SpeccError(f"--kv takes {choices}, with the onnxruntime back end only")


def default_weights(backend: str, stored_as: str) -> str:
    """The CPU always quantises. A GPU keeps the source's float type, if the back end has it."""
    choices = CAPABILITIES[backend].weights
    kept = ["int4"] if backend == "onnxruntime" else _FLOATS
    return stored_as if stored_as in choices and stored_as in kept else choices[0]


def types_for(backend: str, weights: str, kv: str | None = None) -> dict[str, str]:
    if weights in _FLOATS:
        return {"weights": weights, "activations": weights, "kv": kv or weights}
    activations = "int8" if backend == "onnxruntime" else "fp16"
    return {"weights": weights, "activations": activations, "kv": kv or "fp16"}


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
        model = OnnxOperators(decoder, entry.contract, read).trace()
        dtype, wide = _FLOATS[entry.types["activations"]], entry.contract.of_kind(FEATURES)
        quantise = partial(quantise_layers, kind=weights, floats=dtype, calibration=calibration)
        lower_for_gpu(model, dtype, wide, None if weights in _FLOATS else quantise)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if isinstance(state := entry.contract.tensors.get(str(value.name)), StateSpec):
            value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(state.dtype)))
            fixed = {} if backend == "onnxruntime" else {"page_size": PAGE_SIZE}
            value.shape = ir.Shape([fixed.get(str(size), size) for size in state.shape])
    return model
