"""fp8 weights for TensorRT, as the quantise and dequantise nodes that it fuses.

A matmul's input is rounded too, or TensorRT would widen the weights.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from specc.compiler.lowering.calibration import Calibration
from specc.compiler.lowering.gpu import TORCH_TYPES
from specc.compiler.sources.onnx.exported import read_tensor

FP8_LARGEST = 448
_HEADROOM = 4  # An input may be this many times the calibration's largest before fp8 clips it.
_LEAST_SCALE = 2.0**-14  # TensorRT refuses a scale of 0, so this is fp16's least normal number.


def quantise_layers(graph: ir.Graph, floats: ir.DataType, calibration: Calibration) -> None:
    """A matrix stays in `floats` if the calibration has no peak for it."""
    for node in [node for node in graph if node.op_type == "Gemm"]:
        source, weight, bias = (*node.inputs, None)[:3]
        assert source is not None and weight is not None
        if (name := str(weight.name)) not in calibration.peaks:
            continue
        builder = _Builder(graph, weight, floats)
        result = builder.fp8(source, calibration.peaks[name])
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
