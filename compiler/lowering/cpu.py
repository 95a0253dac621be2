"""The decoder's operators as nodes of the fused CPU operators, with packed weights.

A plain layer becomes five nodes. No sum is left to ONNX Runtime's own kernels, whose rounding can
depend on the other rows of a call.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from itertools import takewhile
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from specc.compiler.graph.symbols import Symbol
from specc.compiler.graph.trace import OnnxOperators
from specc.compiler.lowering.calibration import Calibration, with_sharers
from specc.compiler.lowering.packing import LAYOUTS, Layout, balanced, padded_shape
from specc.compiler.sources.base import ReadWeight
from specc.models.decoder import UNROUNDED, Decoder
from specc.models.operators import Experts, Normed, Rows
from specc.runtime.bundle.manifest import ModelEntry
from specc.runtime.errors import SpeccError

# Only a few simple operators are standard, so older runtimes can open the result.
_IR_VERSION, _OPSET = 10, 21
_BY_ROW = ("Linear", "Mul", "PackedExperts", "PostNorm")
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}
_GATED["clamped_silu"] = "clamped_swiglu"
_UNROUNDED = tuple(f".{name}.weight" for name in UNROUNDED)


class CpuOperators(OnnxOperators):
    """The `widened` matrices stay in fp32."""

    def __init__(
        self,
        decoder: Decoder,
        entry: ModelEntry,
        read: ReadWeight,
        calibration: Calibration,
        widened: Collection[str],
    ) -> None:
        super().__init__(decoder, entry.contract, read)
        self._weights, self._read = entry.types["weights"], read
        self._balances = {n: b for n, b in calibration.balances.items() if n not in widened}
        self._layouts = calibration.layouts
        self._outliers = [*calibration.head_outliers]
        self._widened = {own for name in widened for own in with_sharers(name)}
        self._norms: dict[Tensor, Normed] = {}  # A matmul that reads one of these fuses it.
        self._pack = lru_cache(maxsize=1)(self._pack_uncached)  # A matrix's parts are read in turn.

    def trace(self) -> ir.Model:
        model = super().trace()
        if type(self._decoder) is Decoder:  # A head or an encoder picks those rows by itself.
            _pick_scored_rows_early(model.graph)
        model.ir_version, model.opset_imports[""] = _IR_VERSION, _OPSET
        return model

    def embedding(self, ids: Tensor, table: nn.Embedding) -> Tensor:
        names, (outputs, inputs) = self._names(table), table.weight.shape
        sizes = {"layout": self._layout(names[0]).tag, "inputs": inputs, "outputs": outputs}
        operands = [ids, *self._parts(names, table.weight.shape)]
        return self._node("Embedding", operands, inputs, **sizes)

    def linear(
        self,
        rows: Rows,
        matrix: nn.Linear | nn.Embedding,
        activation: str = "none",
        gate: nn.Linear | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        halves, normed = [gate, matrix] if gate else [matrix], self._normed(rows)
        names, shape = self._names(*halves), matrix.weight.shape
        input_scales = self._input_scales(names[0])
        if self._outliers and matrix is (self._decoder.head or self._decoder.embedding):
            residual, input_scales = self._split_outliers(normed, names[0], shape)
        extras = [residual, self._bias(halves), input_scales]
        activation = _GATED[activation] if gate else activation
        return self._linear(normed, names, shape, extras, activation)

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        normed, spec, shape = self._normed(rows), experts.spec, experts.up.weight.shape
        assert not isinstance(normed.norm, nn.LayerNorm)
        names = self._names(*experts.first_matrices)
        down = self._parts(self._names(experts.down), experts.down.weight.shape)
        operands = [normed.rows, *self._parts(names, shape), *down, router_logits]
        operands += [getattr(normed.norm, "weight", None), residual, self._input_scales(names[0])]
        operands += [self._bias(experts.first_matrices), experts.down.bias, experts.choice_bias]
        attributes = {"layout": self._layout(names[0]).tag, "inputs": shape[2], "outputs": shape[1]}
        attributes["epsilon"] = getattr(normed.norm, "eps", 0.0)
        attributes["activation"] = _GATED[spec.activation] if spec.gated else spec.activation
        return self._node("PackedExperts", operands, **attributes, **spec.attributes)

    def norm(self, rows: Tensor, norm: nn.Module | None, residual: Tensor | None = None) -> Tensor:
        if not isinstance(norm, nn.RMSNorm):
            return super().norm(rows, norm, residual)
        result = self._node("PostNorm", [rows, norm.weight, residual], epsilon=norm.eps)
        if residual is None:
            self._norms[result] = Normed(rows, norm)
        return result

    def _bias(self, halves: Sequence[nn.Module]) -> Any:
        """Returns the bias of a matrix, after that of its gate if it has one."""
        biases = [getattr(half, "bias", None) for half in halves]
        if len(biases) == 1 or biases[0] is None:
            return biases[0]
        own = [self._recorder.names[half.get_parameter("bias")] for half in halves]
        return self._constant(f"{own[0]}es", torch.cat([*map(self._read, own)], dim=-1))

    def _normed(self, rows: Rows) -> Normed:
        if isinstance(rows, Normed):
            return rows if rows.norm else self._normed(rows.rows)
        return self._norms.get(rows) or Normed(rows, None)

    def _linear(
        self,
        normed: Normed,
        names: tuple[str, ...],
        shape: Sequence[int],
        extras: Sequence[Any] = (None, None, None),
        activation: str = "none",
    ) -> Tensor:
        """The extras are the residual, the bias and the inputs' scales."""
        weight, bias = (getattr(normed.norm, name, None) for name in ("weight", "bias"))
        operands = [normed.rows, *self._parts(names, shape), weight, extras[0], bias, *extras[1:]]
        attributes = {"layout": self._layout(names[0]).tag, "inputs": shape[1], "outputs": shape[0]}
        attributes |= {"epsilon": getattr(normed.norm, "eps", 0.0), "activation": activation}
        return self._node("Linear", operands, shape[0], **attributes)

    def _split_outliers(
        self, normed: Normed, name: str, shape: Sequence[int]
    ) -> tuple[Tensor, Symbol]:
        """Returns the outliers' part of the logits, and scales that zero them in the rest."""
        picker = nn.functional.one_hot(torch.tensor(self._outliers), shape[1]).float()
        own = {"outlier_picker.weight": picker}
        own["outlier_head.weight"] = self._read(name)[:, self._outliers]
        self._widened |= own.keys()
        read = self._read
        self._read = lambda name: own[name] if name in own else read(name)
        for own_name, matrix in own.items():
            normed = Normed(self._linear(normed, (own_name,), matrix.shape), None)
        return normed.rows, self._constant(_part_name(name, "input_scales"), 1 - picker.sum(0))

    def _names(self, *modules: nn.Module) -> tuple[str, ...]:
        return tuple(self._recorder.names[module.get_parameter("weight")] for module in modules)

    def _layout(self, name: str) -> Layout:
        """A gate's layout also serves its up matrix."""
        if name in self._widened or f".{name}".endswith(_UNROUNDED):
            return LAYOUTS["fp32"]
        # The embedding and the head have no balance, and lose too much in int4.
        is_spared = self._weights == "int4" and not name.startswith("layers.")
        layout = LAYOUTS[self._layouts.get(name, "int8" if is_spared else self._weights)]
        return balanced(layout, self._balances[name]) if name in self._balances else layout

    def _input_scales(self, name: str) -> Symbol | None:
        balance = self._balances.get(name)
        return balance and self._constant(_part_name(name, "input_scales"), 1 / balance.gains)

    def _constant(self, name: str, values: Tensor) -> Symbol:
        return self._recorder.initializer(name, values.shape, values.numpy)

    def _parts(self, names: tuple[str, ...], shape: Sequence[int]) -> list[Symbol | None]:
        """Returns a packed matrix's values and scales. They are computed as they are written."""
        *experts, outputs, inputs = shape
        outputs, inputs = padded_shape(outputs, inputs, len(names))
        parts = {
            kind: self._recorder.initializer(
                _part_name(names[0], kind),
                part.shape(prod(experts) * outputs, inputs),
                partial(lambda kind: self._pack(names)[kind], kind),
                part.dtype,
            )
            for kind, part in self._layout(names[0]).parts.items()
        }
        return [parts["values"], parts.get("scales")]

    def _pack_uncached(self, names: tuple[str, ...]) -> dict[str, NDArray[Any]]:
        try:
            layout, arrays = self._layout(names[0]), [self._read(name).numpy() for name in names]
            if arrays[0].ndim == 2:
                return layout.pack(arrays)
            experts = [layout.pack(own) for own in zip(*arrays, strict=True)]
            return {name: np.concatenate([own[name] for own in experts]) for name in layout.parts}
        except ValueError as error:
            raise SpeccError(f"cannot pack {names[0]}: {error}; check the source") from error


def _part_name(weight: str, part: str) -> str:
    return f"{weight.removesuffix('.weight')}.{part}"


def _pick_scored_rows_early(graph: ir.Graph) -> None:
    """A row that needs no logits is done once the last attention has cached its key and value."""
    rows = next((value for value in graph.inputs if value.name == "logit_rows"), None)
    for picking in rows.consumers() if rows else ():
        if (last := picking.inputs[0]) and len(last.consumers()) > 1:
            continue  # A draft head reads every row's output.
        before = reversed(graph[: list(graph).index(picking)])
        tail = list(takewhile(lambda node: node.op_type in _BY_ROW, before))
        if not tail:
            continue
        for node in tail:
            node.outputs[0].shape = None
            for index, value in enumerate(node.inputs):
                if value and not value.is_initializer() and value.producer() not in tail:
                    graph.insert_before(node, early := ir.node("Gather", [value, rows]))
                    node.replace_input_with(index, early.outputs[0])
        picking.outputs[0].replace_all_uses_with(tail[0].outputs[0])
        graph.remove(picking, safe=True)
