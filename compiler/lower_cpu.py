"""Rewrites an exported graph into the fused CPU operators, with packed weights.

A layer becomes five nodes. Nothing that computes is left to ONNX Runtime's own kernels, whose
rounding can depend on the other rows of a call.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from specc.compiler.packing import Layout, padded_shape
from specc.compiler.trace import DOMAIN
from specc.runtime.errors import SpeccError

# Only Gather is standard afterwards, so older runtimes can open the result.
_IR_VERSION, _OPSET = 10, 21
_RUNNABLE = {("", "Gather"), (DOMAIN, "Embedding"), (DOMAIN, "Linear"), (DOMAIN, "TreeAttention")}


def lower_for_cpu(model: ir.Model, layout: Layout, cache_type: ir.DataType) -> None:
    graph = model.graph
    matrices = _PackedMatrices(graph, layout)
    # Outermost patterns first: a sum or a gate takes in the products under it.
    for fuse in (_fuse_residual, _fuse_swiglu, _fuse_product, _fuse_embedding):
        for node in list(graph):
            if fused := fuse(node, matrices):
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], [fused], node.outputs, fused.outputs
                )
        passes.RemoveUnusedNodesPass()(model)
    for node in graph:
        if (node.domain, node.op_type) not in _RUNNABLE:
            raise SpeccError(
                f"the CPU back end cannot run the {node.op_type} node {node.name}; "
                "export the model again, and leave the graph as it is"
            )
    for value in (*graph.inputs, *graph.outputs):
        if str(value.name).startswith("kv_pages"):
            value.dtype = cache_type
    model.ir_version, model.opset_imports[""] = _IR_VERSION, _OPSET
    model.metadata_props.clear()


class _PackedMatrices:
    """Makes the initializers of packed matrices, which are computed only as they are written."""

    def __init__(self, graph: ir.Graph, layout: Layout) -> None:
        self._graph = graph
        self._layout = layout
        self._pack = lru_cache(maxsize=1)(self._pack_uncached)  # its parts are read in a row

    def node(
        self,
        op_type: str,
        source: ir.Value | None,
        halves: Sequence[ir.Value],
        extras: Sequence[ir.Value | None] = (),
        **attributes: str | float,
    ) -> ir.Node:
        outputs, inputs = _shape(halves[0])
        parts = [self._part(tuple(halves), part) for part in ("values", "scales")]
        attributes |= {"layout": self._layout.tag, "inputs": inputs, "outputs": outputs}
        return ir.node(op_type, [source, *parts, *extras], attributes, domain=DOMAIN)

    def _part(self, halves: tuple[ir.Value, ...], part_name: str) -> ir.Value | None:
        if (part := self._layout.parts.get(part_name)) is None:
            return None
        name = f"{str(halves[0].name).removesuffix('.weight')}.{part_name}"
        if name not in self._graph.initializers:  # a tied embedding is asked for twice
            outputs, inputs = _shape(halves[0])
            shape = ir.Shape(part.shape(*padded_shape(outputs, inputs, len(halves))))
            dtype = ir.DataType.from_numpy(np.dtype(part.dtype))
            tensor = ir.LazyTensor(partial(self._read, halves, part_name), dtype, shape, name=name)
            self._graph.register_initializer(ir.val(name, dtype, shape, const_value=tensor))
        return self._graph.initializers[name]

    def _read(self, halves: tuple[ir.Value, ...], part_name: str) -> ir.TensorProtocol:
        return ir.Tensor(self._pack(halves)[part_name])

    def _pack_uncached(self, halves: tuple[ir.Value, ...]) -> dict[str, NDArray[Any]]:
        tensors = [half.const_value for half in halves if half.const_value is not None]
        try:
            return self._layout.pack([tensor.numpy() for tensor in tensors])
        except ValueError as error:
            raise SpeccError(f"cannot pack {halves[0].name}: {error}; check the source") from error
        finally:
            for tensor in tensors:
                if isinstance(tensor, ir.ExternalTensor):
                    tensor.release()


def _fuse_residual(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """residual + x @ W^T"""
    if node.op_type == "Add" and (product := _product(_producer(node.inputs[1], "Gemm"))):
        return _linear(matrices, product[0], [product[1]], residual=node.inputs[0])
    return None


def _fuse_swiglu(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """g * sigmoid(g) * (x @ Up^T), where g = x @ Gate^T"""
    if node.op_type != "Mul" or not (silu := _producer(node.inputs[0], "Mul")):
        return None
    sigmoid = _producer(silu.inputs[1], "Sigmoid")
    gate, up = (_product(_producer(v, "Gemm")) for v in (silu.inputs[0], node.inputs[1]))
    if not (sigmoid and gate and up and sigmoid.inputs[0] is silu.inputs[0] and gate[0] is up[0]):
        return None
    return _linear(matrices, gate[0], [gate[1], up[1]])


def _fuse_product(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    product = _product(node)
    return _linear(matrices, product[0], [product[1]]) if product else None


def _fuse_embedding(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return None
    table, ids = node.inputs
    if table is None or not _is_matrix(table) or ids is None or ids.name != "input_ids":
        return None
    return matrices.node("Embedding", ids, [table])


def _linear(
    matrices: _PackedMatrices,
    source: ir.Value | None,
    halves: Sequence[ir.Value],
    residual: ir.Value | None = None,
) -> ir.Node:
    norm_weight, epsilon = None, 0.0
    norm = _producer(source, "RMSNormalization")
    if norm and norm.attributes.get_int("axis", -1) == -1:
        source, norm_weight = norm.inputs
        epsilon = norm.attributes.get_float("epsilon", 1e-5)
    activation = "swiglu" if len(halves) == 2 else "none"
    return matrices.node(
        "Linear", source, halves, [norm_weight, residual], epsilon=epsilon, activation=activation
    )


def _product(node: ir.Node | None) -> tuple[ir.Value | None, ir.Value] | None:
    """x and W, if the node computes exactly x @ W^T for a constant W."""
    if node is None or node.op_type != "Gemm" or len(node.inputs) != 2:
        return None
    get_int, (source, weight) = node.attributes.get_int, node.inputs
    form = (get_int("transA", 0), get_int("transB", 0), node.attributes.get_float("alpha", 1.0))
    return (source, weight) if form == (0, 1, 1.0) and weight and _is_matrix(weight) else None


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def _is_matrix(value: ir.Value) -> bool:
    return value.const_value is not None and len(value.const_value.shape) == 2


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())
