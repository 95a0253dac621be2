"""Rewrites an exported graph for TensorRT and torch, with plain weights and explicit types."""

from functools import partial

import numpy as np
import onnx_ir as ir
import torch

from specc.compiler.graph.trace import DOMAIN, require_runnable
from specc.compiler.sources.onnx.exported import read_tensor
from specc.runtime.errors import SpeccError

# Without RMSNormalization, so that every TensorRT 10 can parse the result.
_IR_VERSION, _OPSET = 9, 20
_NORMS = ("LayerNormalization", "RMSNormalization")
_RUNNABLE = {
    *(("", op_type) for op_type in ("Add", "Gather", "Gelu", "Gemm", "Mul", "Relu", "Sigmoid")),
    *(("", op_type) for op_type in _NORMS),
    *((DOMAIN, op_type) for op_type in ("HeadNorms", "TreeAttention")),
}
_TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


def lower_for_gpu(model: ir.Model, dtype: ir.DataType) -> None:
    graph = model.graph
    require_runnable(graph, _RUNNABLE, "the GPU back ends")
    _narrow(graph, dtype)
    for node in list(graph):
        if node.op_type in (*_NORMS, "HeadNorms"):
            builder = _NormBuilder(dtype, node.attributes.get_float("epsilon", 1e-5))
            result = builder.norm(*node.inputs) if node.op_type in _NORMS else builder.heads(node)
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], builder.nodes, node.outputs, [result]
            )
        elif node.op_type == "TreeAttention":  # TensorRT finds a plugin by these, not by its domain
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
            node.attributes.add(ir.AttrString("plugin_version", "1"))
            node.attributes.add(ir.AttrInt64("window", node.attributes.get_int("window", 0)))
    model.ir_version, model.opset_imports[""] = _IR_VERSION, _OPSET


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
    narrowed = read_tensor(weights, _TORCH_TYPES[dtype])
    if not torch.stack(narrowed.aminmax()).isfinite().all():
        raise SpeccError(
            f"{weights.name} is not finite as {dtype.name.lower()}; "
            "check the source, or use --weights bf16"
        )
    return ir.Tensor(narrowed.view(torch.uint8).numpy().view(dtype.numpy()), dtype)


class _NormBuilder(ir.tape.Tape):
    """Norms in plain operators, and in fp32: the squares of real activations overflow fp16."""

    def __init__(self, dtype: ir.DataType, epsilon: float) -> None:
        super().__init__()
        self._dtype = dtype
        self._epsilon = epsilon

    def norm(
        self, source: ir.Value | None, weight: ir.Value | None, bias: ir.Value | None = None
    ) -> ir.Value:
        """A layer norm if it has a bias, and otherwise an RMS norm."""
        wide = self.op("Cast", [source], {"to": ir.DataType.FLOAT})
        if bias is not None:
            wide = self.op("Sub", [wide, self._mean(wide)])
        epsilon = self._constant(np.float32(self._epsilon))
        spread = self.op("Add", [self._mean(self.op("Mul", [wide, wide])), epsilon])
        normed = self.op("Div", [wide, self.op("Sqrt", [spread])])
        scaled = self.op("Mul", [self.op("Cast", [normed], {"to": self._dtype}), weight])
        return scaled if bias is None else self.op("Add", [scaled, bias])

    def heads(self, node: ir.Node) -> ir.Value:
        qkv, query_weight, key_weight = node.inputs
        assert key_weight is not None and key_weight.shape is not None
        counts = [node.attributes.get_int(name, 0) for name in ("heads", "kv_heads", "kv_heads")]
        heads = self.op("Reshape", [qkv, self._constant([0, sum(counts), key_weight.shape[0]])])
        queries, keys, values = self.op_multi_out(
            "Split", [heads, self._constant(counts)], {"axis": 1}, num_outputs=3
        )
        parts = [self.norm(queries, query_weight), self.norm(keys, key_weight), values]
        return self.op("Flatten", [self.op("Concat", parts, {"axis": 1})])

    def _mean(self, value: ir.Value) -> ir.Value:
        return self.op("ReduceMean", [value, self._constant([-1])])

    def _constant(self, value: object) -> ir.Value:
        return self.op("Constant", [], {"value": ir.tensor(np.array(value))})
