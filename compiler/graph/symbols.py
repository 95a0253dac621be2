"""Stand-ins for tensors, which record the torch functions applied to them as ONNX nodes.

The decoder uses only a dozen functions. Recording them takes milliseconds, where torch's own
exporter takes seconds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

Shape = Sequence[int | str | ir.SymbolicDim | None]


class Recorder:
    """Adds nodes to a graph. The module's weights become its initializers, with no values yet."""

    def __init__(self, graph: ir.Graph, module: nn.Module) -> None:
        self._graph = graph
        self._weights: dict[Tensor, ir.Value] = {}
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            self._weights[weight] = ir.val(name, ir.DataType.FLOAT, tuple(weight.shape))
            graph.initializers[name] = self._weights[weight]

    def nodes(
        self, op_type: str, inputs: Sequence[Any], shapes: Sequence[Shape], **attributes: Any
    ) -> list[Any]:
        """Adds a node with an output of each shape. They are floats if any input is."""
        domain, _, op_type = op_type.rpartition("::")
        values = [self._value(each) for each in inputs if each is not None]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=len(shapes))
        has_floats = any(value.dtype == ir.DataType.FLOAT for value in values)
        for output, shape in zip(node.outputs, shapes, strict=True):
            output.dtype = ir.DataType.FLOAT if has_floats else ir.DataType.INT32
            output.shape = ir.Shape(shape)
        self._graph.append(node)
        return [Symbol(self, output) for output in node.outputs]

    def node(
        self, op_type: str, inputs: Sequence[Any], shape: Shape | None = None, **attributes: Any
    ) -> Any:
        """Adds a node with one output, which by default has its first input's shape."""
        return self.nodes(op_type, inputs, [shape or inputs[0].shape], **attributes)[0]

    def _value(self, operand: "Symbol | Tensor | int") -> ir.Value:
        if isinstance(operand, int):  # The decoder adds numbers only to indices.
            constant = ir.node("Constant", [], {"value": ir.tensor(np.array(operand, np.int32))})
            self._graph.append(constant)
            return constant.outputs[0]
        return operand.value if isinstance(operand, Symbol) else self._weights[operand]


class Symbol:
    """One value of the graph. Every float is fp32 until the graph is lowered."""

    dtype = torch.float32

    def __init__(self, recorder: Recorder, value: ir.Value) -> None:
        assert value.shape is not None
        self.recorder, self.value, self.shape = recorder, value, value.shape.dims

    def to(self, dtype: torch.dtype) -> "Symbol":
        return self

    def __add__(self, other: Any) -> Any:
        return self.recorder.node("Add", [self, other])

    def __mul__(self, other: Any) -> Any:
        return self.recorder.node("Mul", [self, other])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        operands = args[0] if function is torch.cat else args
        recorder = next(each.recorder for each in operands if isinstance(each, Symbol))
        return _FUNCTIONS[function](recorder.node, *args, **kwargs or {})


AddNode = Callable[..., Any]


def _gather(node: AddNode, ids: Symbol, table: Any, **_: Any) -> Any:
    return node("Gather", [table, ids], [*ids.shape, table.shape[1]], axis=0)


def _gemm(node: AddNode, rows: Symbol, weight: Tensor, bias: Tensor | None = None) -> Any:
    return node("Gemm", [rows, weight, bias], [rows.shape[0], len(weight)], transB=1)


def _norm(op_type: str) -> Callable[..., Any]:
    def add(node: AddNode, rows: Symbol, _: Any, *, eps: float, **weights: Tensor | None) -> Any:
        return node(op_type, [rows, weights["weight"], weights.get("bias")], epsilon=eps, axis=-1)

    return add


def _concat(node: AddNode, parts: Sequence[Any], dim: int = 0) -> Any:
    width = sum(part.shape[1] for part in parts) if dim else parts[0].shape[1]
    return node("Concat", parts, [parts[0].shape[0] if dim else None, width], axis=dim)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    functional.embedding: _gather,
    functional.linear: _gemm,
    functional.rms_norm: _norm("RMSNormalization"),
    functional.layer_norm: _norm("LayerNormalization"),
    functional.silu: lambda node, rows, **_: rows * node("Sigmoid", [rows]),
    functional.gelu: lambda node, rows, **form: node("Gelu", [rows], **form),
    functional.relu: lambda node, rows, **_: node("Relu", [rows]),
    torch.sigmoid: lambda node, rows: node("Sigmoid", [rows]),
    torch.add: lambda node, first, second: first + second,
    torch.cat: _concat,
}
