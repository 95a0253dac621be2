"""Rewrites a traced graph for TensorRT and torch, with plain weights and explicit types."""

from collections.abc import Callable, Container
from functools import partial

import numpy as np
import onnx_ir as ir
import torch

from specc.compiler.graph.trace import DOMAIN
from specc.compiler.sources.onnx.exported import read_tensor
from specc.runtime.errors import SpeccError

# Each is an IR version and an opset. They predate RMSNormalization, which TensorRT 10 may lack.
_PLAIN, _QUANTISED = (9, 20), (10, 21)
_NORMS = ("LayerNormalization", "RMSNormalization")
TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


def lower_for_gpu(
    model: ir.Model,
    dtype: ir.DataType,
    wide: Container[str] = (),
    quantise: Callable[[ir.Graph], None] | None = None,
) -> None:
    """The inputs and outputs that are named in `wide` stay in fp32."""
    graph = model.graph
    if quantise:
        quantise(graph)
    _narrow(graph, dtype)
    for node in list(graph):
        if node.op_type == "HeadNorms" and len(node.inputs) != 3:
            continue  # TensorRT is never given this form, and torch reads only the weights.
        if node.op_type in (*_NORMS, "HeadNorms", "Softcap"):
            builder = _NormBuilder(dtype, node.attributes.get_float("epsilon", 1e-5))
            result = builder.expand(node)
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], builder.nodes, node.outputs, [result]
            )
        elif node.op_type == "Gemm" and dtype == ir.DataType.FLOAT16:
            _sum_in_fp32(graph, node)
        elif node.op_type == "TreeAttention":  # TensorRT finds a plugin by these, not by domain.
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
            node.attributes.add(ir.AttrString("plugin_version", "1"))
            node.attributes.add(ir.AttrInt64("window", node.attributes.get_int("window", 0)))
    _widen_ends(graph, dtype, wide)
    model.ir_version, model.opset_imports[""] = _QUANTISED if quantise else _PLAIN


def _sum_in_fp32(graph: ir.Graph, matmul: ir.Node) -> None:
    """TensorRT may add up an fp16 matmul in fp16, unless it finds these casts around them."""
    tape, (*factors, bias) = ir.tape.Tape(), (*matmul.inputs, None)[:3]
    wide = [tape.op("Cast", [factor], {"to": ir.DataType.FLOAT}) for factor in factors]
    result = tape.op(
        "Cast", [tape.op("Gemm", wide, matmul.attributes)], {"to": ir.DataType.FLOAT16}
    )
    result = result if bias is None else tape.op("Add", [result, bias])
    ir.convenience.replace_nodes_and_values(
        graph, matmul, [matmul], tape.nodes, matmul.outputs, [result]
    )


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


def _widen_ends(graph: ir.Graph, dtype: ir.DataType, names: Container[str]) -> None:
    for value in (value for value in graph.inputs if value.name in names):
        narrow = ir.val(f"{value.name}.narrow", dtype, value.shape)
        value.replace_all_uses_with(narrow)
        value.type = ir.TensorType(ir.DataType.FLOAT)
        graph.insert_before(graph[0], ir.node("Cast", [value], {"to": dtype}, outputs=[narrow]))
    for index, value in enumerate(graph.outputs):
        if (name := str(value.name)) in names:
            value.name, wide = f"{name}.narrow", ir.val(name, ir.DataType.FLOAT, value.shape)
            graph.append(ir.node("Cast", [value], {"to": ir.DataType.FLOAT}, outputs=[wide]))
            graph.outputs[index] = wide


def _narrowed(weights: ir.TensorProtocol, dtype: ir.DataType) -> ir.TensorProtocol:
    narrowed = read_tensor(weights, TORCH_TYPES[dtype])
    if not torch.stack(narrowed.aminmax()).isfinite().all():
        raise SpeccError(
            f"{weights.name} is not finite as {dtype.name.lower()}; "
            "check the source, or use --weights bf16"
        )
    return ir.Tensor(narrowed.view(torch.uint8).numpy().view(dtype.numpy()), dtype)


class _NormBuilder(ir.tape.Tape):
    """Expands norms into standard nodes in fp32, since squared activations overflow fp16."""

    def __init__(self, dtype: ir.DataType, epsilon: float) -> None:
        super().__init__()
        self._dtype = dtype
        self._epsilon = epsilon

    def expand(self, node: ir.Node) -> ir.Value:
        if node.op_type == "Softcap":
            return self._softcap(node.inputs[0], node.attributes.get_float("cap", 1.0))
        return self._heads(node) if node.op_type == "HeadNorms" else self.norm(*node.inputs)

    def norm(
        self, source: ir.Value | None, weight: ir.Value | None, bias: ir.Value | None = None
    ) -> ir.Value:
        """Builds a layer norm if there is a bias, and otherwise an RMS norm."""
        wide = self.op("Cast", [source], {"to": ir.DataType.FLOAT})
        if bias is not None:
            wide = self.op("Sub", [wide, self._mean(wide)])
        epsilon = self._constant(np.float32(self._epsilon))
        spread = self.op("Add", [self._mean(self.op("Mul", [wide, wide])), epsilon])
        normed = self.op("Div", [wide, self.op("Sqrt", [spread])])
        scaled = self.op("Mul", [self.op("Cast", [normed], {"to": self._dtype}), weight])
        return scaled if bias is None else self.op("Add", [scaled, bias])

    def _heads(self, node: ir.Node) -> ir.Value:
        qkv, *weights = node.inputs
        sizes = [int(str(weight.shape[0])) for weight in weights if weight and weight.shape]
        heads, kv_heads = (node.attributes.get_int(name, 0) for name in ("heads", "kv_heads"))
        assert qkv is not None and qkv.shape is not None
        head_size = int(str(qkv.shape[1])) // (heads + 2 * kv_heads)
        widths = self._constant([count * head_size for count in (heads, kv_heads, kv_heads)])
        *parts, values = self.op_multi_out("Split", [qkv, widths], {"axis": 1}, num_outputs=3)
        normed = []
        for part, weight, size in zip(parts, weights, sizes, strict=True):
            spans = self.op("Reshape", [part, self._constant([0, -1, size])])
            normed.append(self.op("Flatten", [self.norm(spans, weight)]))
        return self.op("Concat", [*normed, values], {"axis": 1})

    def _softcap(self, source: ir.Value | None, cap: float) -> ir.Value:
        wide, limit = (
            self.op("Cast", [source], {"to": ir.DataType.FLOAT}),
            self._constant(np.float32(cap)),
        )
        capped = self.op("Mul", [self.op("Tanh", [self.op("Div", [wide, limit])]), limit])
        return self.op("Cast", [capped], {"to": self._dtype})

    def _mean(self, value: ir.Value) -> ir.Value:
        return self.op("ReduceMean", [value, self._constant([-1])])

    def _constant(self, value: object) -> ir.Value:
        return self.op("Constant", [], {"value": ir.tensor(np.array(value))})
