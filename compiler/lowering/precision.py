"""The number types that each back end has, and the lowering that gives a graph them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from specc.compiler.lowering.cpu import lower_for_cpu
from specc.compiler.lowering.gpu import lower_for_gpu
from specc.compiler.lowering.packing import LAYOUTS, Balance
from specc.runtime.bundle.contract import StateSpec
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.errors import SpeccError
from specc.runtime.limits import PAGE_SIZE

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
    model: ir.Model, backend: str, entry: ModelEntry, balances: Mapping[ir.Value, Balance]
) -> None:
    weights = entry.types["weights"]
    if backend == "onnxruntime":
        # The embedding and the head have no balance, and lose too much in int4.
        layout = LAYOUTS["int8" if is_calibrated(weights) else weights]
        lower_for_cpu(model, layout, balances)
    else:
        lower_for_gpu(model, _FLOATS[weights])
    for value in (*model.graph.inputs, *model.graph.outputs):
        if isinstance(state := entry.contract.tensors.get(str(value.name)), StateSpec):
            # A new type, since clones of one trace share theirs.
            value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(state.dtype)))
            if backend != "onnxruntime":  # the CUDA kernel has one page size
                value.shape = ir.Shape([PAGE_SIZE if n == "page_size" else n for n in state.shape])
    model.metadata_props.clear()
