"""Rewrites a traced graph into the fused CPU operators, with packed weights.

A plain layer becomes five nodes. No sum is left to ONNX Runtime's own kernels, whose rounding can
depend on the other rows of a call.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import takewhile
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

from specc.compiler.graph.trace import DOMAIN, require_runnable
from specc.compiler.lowering.outliers import split_head
from specc.compiler.lowering.packing import LAYOUTS, Balance, Layout, balanced, padded_shape
from specc.models.decoder import UNROUNDED
from specc.runtime.errors import SpeccError

# Only a few simple operators are standard afterwards, so older runtimes can open the result.
_IR_VERSION, _OPSET = 10, 21
_RUNNABLE = {
    *(("", op_type) for op_type in ("Add", "Cast", "Concat", "Constant", "Gather", "Mul", "Split")),
    *((DOMAIN, op_type) for op_type in ("Embedding", "HeadNorms", "Linear", "TreeAttention")),
    *((DOMAIN, op_type) for op_type in ("PackedExperts", "PostNorm", "Softcap")),
    *((DOMAIN, op_type) for op_type in ("CausalConv", "DeltaRule", "SharedAttention")),
}
_BY_ROW = ("Linear", "Mul", "PackedExperts", "PostNorm")
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}


class _Matmul(NamedTuple):
    """The operands of source @ weight^T + bias."""

    source: ir.Value | None
    weight: ir.Value
    bias: ir.Value | None = None


def lower_for_cpu(
    model: ir.Model,
    weights: str,
    balances: Mapping[ir.Value, Balance],
    head_outliers: Sequence[int],
    is_draft_head: bool = False,
    widened: Collection[ir.Value] = (),
) -> None:
    """The `widened` matrices stay in fp32, and must have no balance."""
    graph = model.graph
    # The embedding and the head have no balance, and lose too much in int4.
    layout = LAYOUTS["int8" if weights == "int4" else weights]
    in_layers = [value for name, value in graph.initializers.items() if name.startswith("layers.")]
    layouts = dict.fromkeys(in_layers, LAYOUTS[weights])
    layouts |= {weight: balanced(weights, balance) for weight, balance in balances.items()}
    unrounded = tuple(f".{name}.weight" for name in UNROUNDED)
    layouts |= {v: LAYOUTS["fp32"] for v in in_layers if str(v.name).endswith(unrounded)}
    # The experts' three matrices share one layout.
    downs = [n.inputs[4] for gate in widened for n in gate.consumers() if n.op_type == "Experts"]
    layouts |= dict.fromkeys([*widened, *filter(None, downs)], LAYOUTS["fp32"])
    input_scales = {weight: 1 / balance.gains.numpy() for weight, balance in balances.items()}
    if head_outliers:
        head, precise = split_head(graph, head_outliers)
        layouts |= dict.fromkeys(precise, LAYOUTS["fp32"])
        input_scales[head] = np.ones(_shape(head)[1], np.float32)
        input_scales[head][head_outliers] = 0
    matrices = _PackedMatrices(graph, defaultdict(lambda: layout, layouts), input_scales)
    # The outermost patterns come first, since a sum or a gate absorbs the matmuls under it.
    sums = (_fuse_experts, _lone_experts, _fuse_post_norm, _fuse_residual)
    matmuls = (_fuse_gate, _fuse_activation, _fuse_sigmoid, _fuse_matmul)
    for fuse in (*sums, *matmuls, _fuse_embedding, _lone_norm):
        for node in list(graph):
            if fused := fuse(node, matrices):
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], [fused], node.outputs, fused.outputs
                )
        passes.RemoveUnusedNodesPass()(model)
    if not is_draft_head:  # A draft head picks those rows by itself.
        _pick_scored_rows_early(graph)
    require_runnable(graph, _RUNNABLE, "the CPU back end")
    model.ir_version, model.opset_imports[""] = _IR_VERSION, _OPSET


def _pick_scored_rows_early(graph: ir.Graph) -> None:
    """A row that needs no logits is done once the last attention has cached its key and value."""
    rows = next((value for value in graph.inputs if value.name == "logit_rows"), None)
    for picking in rows.consumers() if rows else ():
        if (last := picking.inputs[0]) and len(last.consumers()) > 1:
            continue  # A draft head reads every row's output.
        before = reversed(graph[: list(graph).index(picking)])
        tail = list(takewhile(lambda node: node.op_type in _BY_ROW, before))
        for node in tail:
            node.outputs[0].shape = None
            for index, value in enumerate(node.inputs):
                if value and not value.is_initializer() and value.producer() not in tail:
                    graph.insert_before(node, early := ir.node("Gather", [value, rows]))
                    node.replace_input_with(index, early.outputs[0])
        picking.outputs[0].replace_all_uses_with(tail[0].outputs[0])
        graph.remove(picking, safe=True)


class _PackedMatrices:
    """Makes the initializers of packed matrices, which are computed only as they are written."""

    def __init__(
        self,
        graph: ir.Graph,
        layouts: Mapping[ir.Value, Layout],
        input_scales: Mapping[ir.Value, NDArray[np.float32]],
    ) -> None:
        self._graph = graph
        self._layouts = layouts  # A gate's layout also serves its up matrix.
        self._input_scales = input_scales
        self._pack = lru_cache(maxsize=1)(self._pack_uncached)  # Parts are read in turn.

    def node(
        self,
        op_type: str,
        source: ir.Value | None,
        halves: Sequence[ir.Value],
        extras: Sequence[ir.Value | None] = (),
        **attributes: str | float,
    ) -> ir.Node:
        *_, outputs, inputs = _shape(halves[0])
        attributes |= {"layout": self._layouts[halves[0]].tag, "inputs": inputs, "outputs": outputs}
        return ir.node(op_type, [source, *self.parts(halves), *extras], attributes, domain=DOMAIN)

    def parts(self, halves: Sequence[ir.Value]) -> list[ir.Value | None]:
        return [self._part(tuple(halves), part) for part in ("values", "scales")]

    def bias(self, halves: Sequence[_Matmul]) -> ir.Value | None:
        """Returns one matrix's bias, or a gate's bias followed by that of its up matrix."""
        first, *others = (half.bias for half in halves)
        if first is None or not others:
            return first
        parts = [bias.const_value.numpy() for bias in (first, *others) if bias and bias.const_value]
        joined = ir.val(f"{first.name}es", const_value=ir.tensor(np.concatenate(parts)))
        self._graph.register_initializer(joined)
        return joined

    def input_scales(self, weight: ir.Value) -> ir.Value | None:
        if weight not in self._input_scales:
            return None
        name = f"{str(weight.name).removesuffix('.weight')}.input_scales"
        scales = ir.val(name, const_value=ir.tensor(self._input_scales[weight]))
        self._graph.register_initializer(scales)
        return scales

    def _part(self, halves: tuple[ir.Value, ...], part_name: str) -> ir.Value | None:
        if (part := self._layouts[halves[0]].parts.get(part_name)) is None:
            return None
        name = f"{str(halves[0].name).removesuffix('.weight')}.{part_name}"
        if name not in self._graph.initializers:  # A tied embedding is asked for twice.
            *experts, outputs, inputs = _shape(halves[0])
            outputs, inputs = padded_shape(outputs, inputs, len(halves))
            shape = ir.Shape(part.shape(prod(experts) * outputs, inputs))
            dtype = ir.DataType.from_numpy(np.dtype(part.dtype))
            tensor = ir.LazyTensor(partial(self._read, halves, part_name), dtype, shape, name=name)
            self._graph.register_initializer(ir.val(name, dtype, shape, const_value=tensor))
        return self._graph.initializers[name]

    def _read(self, halves: tuple[ir.Value, ...], part_name: str) -> ir.TensorProtocol:
        return ir.Tensor(self._pack(halves)[part_name])

    def _pack_uncached(self, halves: tuple[ir.Value, ...]) -> dict[str, NDArray[Any]]:
        tensors = [half.const_value for half in halves if half.const_value is not None]
        try:
            layout, arrays = self._layouts[halves[0]], [*map(_in_memory, tensors)]
            if arrays[0].ndim == 2:
                return layout.pack(arrays)
            experts = [layout.pack(own) for own in zip(*arrays, strict=True)]
            return {name: np.concatenate([own[name] for own in experts]) for name in layout.parts}
        except ValueError as error:
            raise SpeccError(f"cannot pack {halves[0].name}: {error}; check the source") from error


def _in_memory(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """Copies a tensor and unmaps its file, whose pages would add up to the whole model."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = tensor.numpy().copy()
    tensor.release()
    return array


def _fuse_experts(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """Fuses residual + experts(norm(source), router_logits)."""
    if node.op_type != "Add" or not (experts := _producer(node.inputs[1], "Experts")):
        return None
    return _packed_experts(experts, matrices, residual=node.inputs[0])


def _lone_experts(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    return _packed_experts(node, matrices, residual=None) if node.op_type == "Experts" else None


def _packed_experts(
    experts: ir.Node, matrices: _PackedMatrices, residual: ir.Value | None
) -> ir.Node | None:
    normed, router_logits, gate, up, down = experts.inputs
    if not ((norm := _producer(normed, "RMSNormalization")) and gate and up and down):
        return None
    source, norm_weight = norm.inputs
    extras = [*matrices.parts([down]), router_logits, norm_weight, residual]
    return matrices.node(
        "PackedExperts",
        source,
        [gate, up],
        [*extras, matrices.input_scales(gate)],
        epsilon=norm.attributes.get_float("epsilon", 1e-5),
        activation=_GATED[experts.attributes.get_string("activation", "silu")],
        **{name: experts.attributes.get_int(name, 0) for name in ("chosen", "normalize")},
    )


def _fuse_post_norm(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """Fuses residual + norm(source)."""
    if node.op_type != "Add" or not (norm := _producer(node.inputs[1], "RMSNormalization")):
        return None
    attributes = {"epsilon": norm.attributes.get_float("epsilon", 1e-5)}
    return ir.node("PostNorm", [*norm.inputs, node.inputs[0]], attributes, domain=DOMAIN)


def _lone_norm(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    if node.op_type != "RMSNormalization" or not _is_over_rows(node):
        return None
    attributes = {"epsilon": node.attributes.get_float("epsilon", 1e-5)}
    return ir.node("PostNorm", node.inputs, attributes, domain=DOMAIN)


def _fuse_residual(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """Fuses residual + matmul."""
    if node.op_type == "Add" and (matmul := _matmul(node.inputs[1])):
        return _linear(matrices, [matmul], residual=node.inputs[0])
    return None


def _fuse_gate(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """Fuses activation(matmul) * matmul, if both have the same input."""
    if node.op_type != "Mul" or not (activated := _activated(node.inputs[0])):
        return None
    (activation, gate), up = activated, _matmul(node.inputs[1])
    if not up or gate.source is not up.source:
        return None
    return _linear(matrices, [gate, up], _GATED[activation])


def _fuse_activation(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    activated = _activated(node.outputs[0])
    return _linear(matrices, [activated[1]], activated[0]) if activated else None


def _fuse_sigmoid(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    """Fuses sigmoid(matmul). It must run after SiLU is fused, which holds a sigmoid too."""
    matmul = _matmul(node.inputs[0]) if node.op_type == "Sigmoid" else None
    return _linear(matrices, [matmul], "sigmoid") if matmul else None


def _fuse_matmul(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    matmul = _matmul(node.outputs[0])
    return _linear(matrices, [matmul]) if matmul else None


def _fuse_embedding(node: ir.Node, matrices: _PackedMatrices) -> ir.Node | None:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return None
    table, ids = node.inputs
    if table is None or not _is_matrix(table) or ids is None or ids.name != "input_ids":
        return None
    return matrices.node("Embedding", ids, [table])


def _linear(
    matrices: _PackedMatrices,
    halves: Sequence[_Matmul],
    activation: str = "none",
    residual: ir.Value | None = None,
) -> ir.Node:
    source, norm_weight, norm_bias, epsilon = halves[0].source, None, None, 0.0
    if (norm := _producer(source, "RMSNormalization")) and _is_over_rows(norm):
        source, norm_weight = norm.inputs
    elif (norm := _producer(source, "LayerNormalization")) and _is_over_rows(norm):
        source, norm_weight, norm_bias = norm.inputs
    if norm:
        epsilon = norm.attributes.get_float("epsilon", 1e-5)
    weights = [half.weight for half in halves]
    bias, input_scales = matrices.bias(halves), matrices.input_scales(weights[0])
    extras = [norm_weight, residual, norm_bias, bias, input_scales]
    return matrices.node("Linear", source, weights, extras, epsilon=epsilon, activation=activation)


def _is_over_rows(norm: ir.Node) -> bool:
    return norm.attributes.get_int("axis", -1) == -1


def _activated(value: ir.Value | None) -> tuple[str, _Matmul] | None:
    if node := _producer(value, "Relu"):
        name = "relu"
    elif node := _producer(value, "Gelu"):
        name = "gelu_tanh" if node.attributes.get_string("approximate") == "tanh" else "gelu"
    elif (node := _producer(value, "Mul")) and (sigmoid := _producer(node.inputs[1], "Sigmoid")):
        if sigmoid.inputs[0] is not node.inputs[0]:
            return None
        name = "silu"
    else:
        return None
    matmul = _matmul(node.inputs[0])
    return (name, matmul) if matmul else None


def _matmul(value: ir.Value | None) -> _Matmul | None:
    if not (node := _producer(value, "Gemm")):
        return None
    source, weight, *bias = node.inputs
    transposes = [node.attributes.get_int(name, 0) for name in ("transA", "transB")]
    factors = [node.attributes.get_float(name, 1.0) for name in ("alpha", "beta")]
    if transposes == [0, 1] and factors == [1, 1] and weight and _is_matrix(weight):
        return _Matmul(source, weight, *bias)
    return None


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == op_type else None


def _is_matrix(value: ir.Value) -> bool:
    return value.const_value is not None and len(value.const_value.shape) == 2


def _shape(value: ir.Value) -> tuple[int, ...]:
    assert value.const_value is not None
    return tuple(value.const_value.shape.numpy())
