"""Rewrites an exported graph for TensorRT and torch, with plain weights and explicit types."""

from functools import partial

import numpy as np
import onnx_ir as ir
import torch

from specc.compiler.trace import DOMAIN
from specc.runtime.engines.contract import PAGE_SIZE
from specc.runtime.errors import SpeccError

# Without RMSNormalization, so that every TensorRT 10 can parse the result.
_IR_VERSION, _OPSET = 9, 19
_RUNNABLE = {
    *(("", op_type) for op_type in ("Add", "Gather", "Gemm", "Mul", "RMSNormalization", "Sigmoid")),
    (DOMAIN, "TreeAttention"),
}
_TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


def lower_for_gpu(model: ir.Model, dtype: ir.DataType) -> None:
    graph = model.graph
    for node in graph:
        if (node.domain, node.op_type) not in _RUNNABLE:
            raise SpeccError(
                f"the GPU back ends cannot run the {node.op_type} node {node.name}; "
                "export the model again, and leave the graph as it is"
            )
    _narrow(graph, dtype)
    for node in list(graph):
        if node.op_type == "RMSNormalization":
            _spell_out_norm(graph, node, dtype)
        elif node.op_type == "TreeAttention":  # TensorRT finds a plugin by these, not by its domain
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
            node.attributes.add(ir.AttrString("plugin_version", "1"))
    for value in (*graph.inputs, *graph.outputs):
        if str(value.name).startswith("kv_pages") and value.shape is not None:
            value.shape = ir.Shape([*value.shape[:3], PAGE_SIZE, value.shape[4]])
    model.ir_version, model.opset_imports[""] = _IR_VERSION, _OPSET
    model.metadata_props.clear()


def _narrow(graph: ir.Graph, dtype: ir.DataType) -> None:
    """Gives every float this type, but for the rotary table and its rows, which stay exact."""
    table = graph.initializers["rotary_table"]
    exact = {table, *(node.outputs[0] for node in table.consumers())}
    results = (value for node in graph for value in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        if value.dtype != ir.DataType.FLOAT or value in exact:
            continue
        value.type = ir.TensorType(dtype)
        if (weights := value.const_value) is not None:
            read = partial(_narrowed, weights, dtype)
            value.const_value = ir.LazyTensor(
                read, dtype, ir.Shape(weights.shape.numpy()), name=value.name
            )


def _narrowed(weights: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    narrowed = torch.tensor(weights.numpy(), dtype=_TORCH_TYPES[dtype])
    if isinstance(weights, ir.ExternalTensor):
        weights.release()
    if not torch.stack(narrowed.aminmax()).isfinite().all():
        raise SpeccError(
            f"{weights.name} is not finite as {dtype.name.lower()}; "
            "check the source, or use --weights bf16"
        )
    return ir.Tensor(narrowed.view(torch.uint8).numpy().view(dtype.numpy()), dtype)


def _spell_out_norm(graph: ir.Graph, norm: ir.Node, dtype: ir.DataType) -> None:
    """In fp32: the squares of a real model's activations overflow fp16."""
    source, weight = norm.inputs
    tape = ir.tape.Tape()

    def constant(value: float | list[int], dtype: type) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})

    wide = tape.op("Cast", [source], {"to": ir.DataType.FLOAT})
    mean = tape.op("ReduceMean", [tape.op("Mul", [wide, wide]), constant([1], np.int64)])
    epsilon = constant(norm.attributes.get_float("epsilon", 1e-5), np.float32)
    normed = tape.op("Div", [wide, tape.op("Sqrt", [tape.op("Add", [mean, epsilon])])])
    result = tape.op("Mul", [tape.op("Cast", [normed], {"to": dtype}), weight])
    ir.convenience.replace_nodes_and_values(graph, norm, [norm], tape.nodes, norm.outputs, [result])
