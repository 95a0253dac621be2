"""int4 and fp8 weights for TensorRT, as the quantise and dequantise nodes that it fuses.

int4 rounds only the weights. fp8 rounds a matmul's input too, or TensorRT would widen the weights.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.gpu import TORCH_TYPES
from specc.compiler.lowering.packing import Balance, int4_levels, int4_scales
from specc.compiler.sources.onnx.exported import read_tensor

INT4_BLOCK = 64  # It is the smallest block that TensorRT takes.
FP8_LARGEST = 448
_HEADROOM = 4  # An input may be this many times the calibration's largest before fp8 clips it.
_LEAST_SCALE = 2.0**-14  # TensorRT refuses a scale of 0, so this is fp16's least normal number.


def quantise_layers(
    graph: ir.Graph, kind: str, floats: ir.DataType, calibration: Calibration
) -> None:
    """A matrix stays in `floats` if int4's blocks do not divide it, or fp8 has no peak for it."""
    for node in [node for node in graph if node.op_type == "Gemm"]:
        source, weight, bias = (*node.inputs, None)[:3]
        assert source is not None and weight is not None and weight.const_value is not None
        builder, inputs = _Builder(graph, weight, floats), weight.const_value.shape.numpy()[1]
        name = str(weight.name)
        if kind == "int4" and name.startswith("layers.") and inputs % INT4_BLOCK == 0:
            result = builder.int4(source, calibration.balances.get(name))
        elif kind == "fp8" and name in calibration.peaks:
            result = builder.fp8(source, calibration.peaks[name])
        else:
            continue
        result = result if bias is None else builder.op("Add", [result, bias])
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], builder.nodes, node.outputs, [result]
        )
        del graph.initializers[name]
        node.replace_input_with(1, None)


class _Builder(ir.tape.Tape):
    """Builds the nodes of one quantised matmul. Its matrix is stored as [inputs, outputs]."""

    def __init__(self, graph: ir.Graph, weight: ir.Value, floats: ir.DataType) -> None:
        super().__init__()
        assert weight.const_value is not None
        self._graph = graph
        self._floats = floats
        self._name = str(weight.name).removesuffix(".weight")
        self._read = partial(read_tensor, weight.const_value)
        self._outputs, self._inputs = weight.const_value.shape.numpy()

    def int4(self, source: ir.Value, balance: Balance | None) -> ir.Value:
        gains, importance = balance or torch.ones(2, self._inputs)

        def blocks() -> Tensor:
            return (self._read() * gains).view(self._outputs, -1, INT4_BLOCK)

        @cache
        def scales() -> Tensor:
            own = blocks()
            fitted = int4_scales(own, -own.abs().amax(-1, True), importance.view(-1, INT4_BLOCK))
            return self._as_scales(fitted)

        def levels() -> Tensor:
            return int4_levels(blocks(), scales().float()).flatten(1).T

        if balance:
            shrink = self._stored("input_scales", self._floats, [self._inputs], lambda: 1 / gains)
            source = self.op("Mul", [source, shrink])
        shape = [self._inputs // INT4_BLOCK, self._outputs]
        parts = [
            self._stored("values", ir.DataType.INT4, [self._inputs, self._outputs], levels),
            self._stored("scales", self._floats, shape, lambda: scales().squeeze(2).T),
        ]
        matrix = self.op("DequantizeLinear", parts, {"axis": 0, "block_size": INT4_BLOCK})
        return self.op("MatMul", [source, matrix])

    def fp8(self, source: ir.Value, peak: float) -> ir.Value:
        @cache
        def scales() -> Tensor:
            return self._as_scales(self._read().abs().amax(1) / FP8_LARGEST)

        def values() -> Tensor:
            return (self._read().T / scales()).clamp(-FP8_LARGEST, FP8_LARGEST)

        fp8 = ir.DataType.FLOAT8E4M3FN
        input_scale = self._as_scales(torch.tensor(peak * _HEADROOM) / FP8_LARGEST)
        scale = self._stored("input_scale", self._floats, [], lambda: input_scale)
        zero = self._stored("input_zero", fp8, [], partial(torch.zeros, ()))
        rounded = self.op("QuantizeLinear", [source, scale, zero])
        parts = [
            self._stored("values", fp8, [self._inputs, self._outputs], values),
            self._stored("scales", self._floats, [self._outputs], scales),
        ]
        return self.op(
            "MatMul",
            [
                self.op("DequantizeLinear", [rounded, scale, zero]),
                self.op("DequantizeLinear", parts, {"axis": 1}),
            ],
        )

    def _as_scales(self, exact: Tensor) -> Tensor:
        return exact.clamp(min=_LEAST_SCALE).to(TORCH_TYPES[self._floats])

    def _stored(
        self, part: str, dtype: ir.DataType, sizes: list[int], compute: Callable[[], Tensor]
    ) -> ir.Value:
        """Adds an initializer whose values are computed only as they are written."""

        def read() -> ir.TensorProtocol:
            return ir.Tensor(np.array(compute().float().numpy(), dtype.numpy(), order="C"), dtype)

        name, shape = f"{self._name}.{part}", ir.Shape(sizes)
        value = ir.val(name, dtype, shape, const_value=ir.LazyTensor(read, dtype, shape, name=name))
        self._graph.register_initializer(value)
        return value
