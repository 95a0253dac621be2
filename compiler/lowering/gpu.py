"""The graph that TensorRT gets: standard nodes and specc's plugins, with explicit types."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from specc.compiler.graph.trace import DOMAIN, OnnxOperators
from specc.compiler.sources.base import ReadWeight
from specc.compiler.sources.onnx.exported import read_tensor
from specc.models.decoder import Decoder
from specc.runtime.bundle.contract import FEATURES
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.engines.cuda.operators import CudaOperators
from specc.runtime.errors import SpeccError

# Each is an IR version and an opset that TensorRT 10 reads.
_PLAIN, _QUANTISED = (9, 20), (10, 21)
_PLUGIN = {"plugin_namespace": DOMAIN, "plugin_version": "1"}  # TensorRT ignores a node's domain.
TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
}


class PluginOperators(CudaOperators, OnnxOperators):
    def __init__(self, decoder: Decoder, model: ModelEntry, read: ReadWeight) -> None:
        OnnxOperators.__init__(self, decoder, model.contract, read)
        self.model = model

    def emit(
        self, name: str, inputs: list[Tensor], states: Sequence[str], attributes: dict[str, Any]
    ) -> Tensor:
        width = attributes["outputs"]
        return self._updating(name, inputs, attributes | _PLUGIN, inputs[0], width, [*states])

    def lower(self, dtype: ir.DataType, quantise: Callable[[ir.Graph], None] | None) -> ir.Model:
        """Traces the decoder, and gives its floats this type. Its ends stay in fp32."""
        model = self.trace()
        if quantise:
            quantise(model.graph)
        _narrow(model.graph, dtype)
        for node in list(model.graph):
            if node.op_type == "Gemm" and dtype == ir.DataType.FLOAT16:
                _sum_in_fp32(model.graph, node)
        wide = {*self.model.contract.of_kind(FEATURES), *self.model.contract.given_inputs}
        _widen_ends(model.graph, dtype, wide)
        model.ir_version, model.opset_imports[""] = _QUANTISED if quantise else _PLAIN
        return model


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
    """Gives every float this type, but for the rotations, which stay exact."""
    exact = {node.inputs[1] for node in graph if node.op_type.endswith("Attention")}
    for node in reversed(graph):
        exact.update(node.inputs if node.outputs[0] in exact else ())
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
    for value in (value for value in graph.inputs if value.name in names and value.dtype == dtype):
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
