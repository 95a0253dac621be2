"""Stand-ins for tensors, which record the torch functions applied to them as ONNX nodes.

The decoder uses only a dozen functions. Recording them takes milliseconds, where torch's own
exporter takes seconds.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from specc.compiler.sources.base import ReadWeight

Shape = Sequence[int | str | ir.SymbolicDim | None]


class Recorder:
    """Adds nodes to a graph. The module's weights become initializers, which are read lazily."""

    def __init__(self, graph: ir.Graph, module: nn.Module, read: ReadWeight) -> None:
        self.graph = graph
        self.names = {w: name for name, w in (*module.named_parameters(), *module.named_buffers())}
        for weight, name in self.names.items():
            dtype = np.float32 if weight.is_floating_point() else np.int32
            self.initializer(name, weight.shape, partial(lambda n: read(n).numpy(), name), dtype)

    def initializer(
        self, name: str, shape: Sequence[int], read: Callable[[], Any], dtype: Any = np.float32
    ) -> "Symbol":
        """Adds one, unless the name is taken. `read` is called only as its values are written."""
        if name not in self.graph.initializers:
            kind, sizes = ir.DataType.from_numpy(np.dtype(dtype)), ir.Shape(tuple(shape))
            tensor = ir.LazyTensor(lambda: ir.Tensor(read()), kind, sizes, name=name)
            self.graph.register_initializer(ir.val(name, kind, sizes, const_value=tensor))
        return Symbol(self, self.graph.initializers[name])

    def nodes(
        self, op_type: str, inputs: Sequence[Any], shapes: Sequence[Shape], /, **attributes: Any
    ) -> list[Any]:
        """Adds a node with an output of each shape. They are floats if any input is."""
        domain, _, op_type = op_type.rpartition("::")
        values = [None if each is None else self._value(each) for each in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=len(shapes))
        has_floats = any(value and value.dtype != ir.DataType.INT32 for value in values)
        for output, shape in zip(node.outputs, shapes, strict=True):
            output.dtype = ir.DataType.FLOAT if has_floats else ir.DataType.INT32
            output.shape = ir.Shape(shape)
        self.graph.append(node)
        return [Symbol(self, output) for output in node.outputs]

    def node(
        self, op_type: str, inputs: Sequence[Any], shape: Shape | None = None, /, **attributes: Any
    ) -> Any:
        """Adds a node with one output, which by default has its first input's shape."""
        return self.nodes(op_type, inputs, [shape or inputs[0].shape], **attributes)[0]

    def constant(self, integers: NDArray[np.integer]) -> "Symbol":
        node = ir.node("Constant", [], {"value": (tensor := ir.tensor(integers))})
        node.outputs[0].dtype, node.outputs[0].shape = tensor.dtype, ir.Shape(integers.shape)
        self.graph.append(node)
        return Symbol(self, node.outputs[0])

    def _value(self, operand: "Symbol | Tensor | int") -> ir.Value:
        if isinstance(operand, int):  # The decoder adds numbers only to indices.
            return self.constant(np.array(operand, np.int32)).value
        if isinstance(operand, Symbol):
            return operand.value
        return self.graph.initializers[self.names[operand]]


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


def _clamp(node: AddNode, values: Symbol, least: Any, most: Any = None) -> Any:
    raised = node("Max", [values, least])
    return raised if most is None else node("Min", [raised, most])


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
    torch.sub: lambda node, first, second: node("Sub", [first, second]),
    torch.clamp: _clamp,
    torch.cat: _concat,
}
