"""The number types that each back end has, and the lowering that gives a graph them."""

from collections.abc import Mapping

import onnx_ir as ir

from specc.compiler.lowering.cpu import lower_for_cpu
from specc.compiler.lowering.gpu import lower_for_gpu
from specc.compiler.lowering.packing import LAYOUTS, Balance
from specc.runtime.errors import SpeccError

_FLOATS = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16, "fp32": ir.DataType.FLOAT}
_CHOICES = {
    "onnxruntime": ("int8", "int4", "fp32"),
    "tensorrt": ("fp16", "bf16"),
    "torch": ("fp16", "bf16", "fp32"),
}


def require_weights(backend: str, role: str, weights: str | None) -> None:
    choices = _CHOICES[backend]
    if weights is not None and weights not in choices:
        raise SpeccError(
            f"the {backend} back end has no {weights} weights for a {role}; "
            f"use {' or '.join(choices)}"
        )


def default_weights(backend: str, stored_as: str) -> str:
    """int8 on the CPU, and otherwise the checkpoint's own type, if the back end has it."""
    choices = _CHOICES[backend]
    return stored_as if backend != "onnxruntime" and stored_as in choices else choices[0]


def types_for(weights: str) -> dict[str, str]:
    if weights in _FLOATS:
        return {"weights": weights, "activations": weights, "kv": weights}
    return {"weights": weights, "activations": "int8", "kv": "fp16"}


def is_calibrated(weights: str) -> bool:
    return weights == "int4"


def lower(
    model: ir.Model, backend: str, weights: str, balances: Mapping[ir.Value, Balance]
) -> None:
    if backend == "onnxruntime":
        # The embedding and the head have no balance, and lose too much in int4.
        layout = LAYOUTS["int8" if is_calibrated(weights) else weights]
        lower_for_cpu(model, layout, _FLOATS[types_for(weights)["kv"]], balances)
    else:
        lower_for_gpu(model, _FLOATS[weights])
