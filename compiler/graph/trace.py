"""Traces the decoder into an ONNX graph that follows the engine contract."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from specc.compiler.graph.symbols import Recorder, Symbol
from specc.compiler.sources.base import ReadWeight, Source
from specc.compiler.sources.onnx.exported import ExportedSource
from specc.models.decoder import Decoder
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Experts, HeadNorms, Operators, Rows, plus, value_of
from specc.models.recurrent import CausalConv, DeltaRule, Recurrence, SelectiveScan
from specc.runtime.bundle.contract import (
    ATTENTION_INDICES,
    KV_PAGES,
    Contract,
    decoder_contract,
)
from specc.runtime.errors import SpeccError

IR_VERSION, OPSET = 11, 23
DOMAIN = "specc"
_INT32, _FLOAT = ir.DataType.INT32, ir.DataType.FLOAT


class OnnxOperators(Operators):
    """Emits a node in specc's domain for each operator that standard ONNX lacks.

    The others trace to standard nodes. Each updated state replaces the old one in `tensors`.
    """

    def __init__(self, decoder: Decoder, contract: Contract, read: ReadWeight) -> None:
        inputs = {
            name: ir.val(name, _INT32 if spec.dtype == "int32" else _FLOAT, spec.shape)
            for name, spec in contract.graph_inputs.items()
        }
        opsets = {"": OPSET, DOMAIN: 1}
        graph = ir.Graph([*inputs.values()], [], nodes=[], opset_imports=opsets, name="main_graph")
        self._decoder, self._contract = decoder, contract
        self._recorder = Recorder(graph, decoder, read)
        symbols: dict[str, Any] = {name: Symbol(self._recorder, v) for name, v in inputs.items()}
        super().__init__(symbols)

    def trace(self) -> ir.Model:
        """Runs the decoder once, and returns its graph."""
        graph, results = self._recorder.graph, self._decoder(self.tensors, self)
        results |= {state.output: self.tensors[n] for n, state in self._contract.states.items()}
        for name in self._contract.graph_outputs:
            results[name].value.name = name
            graph.outputs.append(results[name].value)
        model = ir.Model(graph, ir_version=IR_VERSION, producer_name="specc")
        passes.RemoveUnusedNodesPass()(model)
        return model

    def where_given(self, given: Tensor, own: Tensor) -> Tensor:
        node, ids = self._recorder.node, self.tensors["input_ids"]
        axes = self._recorder.constant(np.array([1], np.int64))
        column = node("Unsqueeze", [ids, axes], [ids.shape[0], 1])
        is_given = node("Less", [column, 0])
        column.value.dtype, is_given.value.dtype = _INT32, ir.DataType.BOOL
        result: Tensor = node("Where", [is_given, given, own], own.shape)
        return result

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        spec, matrices = experts.spec, (experts.gate, experts.up, experts.down)
        inputs = [value_of(rows), router_logits, *(own and own.weight for own in matrices)]
        inputs += [*(own and own.bias for own in matrices), experts.choice_bias]
        mixed = self._node("Experts", inputs, **spec.attributes, activation=spec.activation)
        return plus(residual, mixed)

    def head_norms(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        (heads, kv_heads, _), inputs = norms.spec.head_counts, [qkv, *norms.parameters()]
        return self._node(
            "HeadNorms", inputs, heads=heads, kv_heads=kv_heads, epsilon=norms.epsilon
        )

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        return self._node("Softcap", [values], cap=cap)

    def attention(
        self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        cache = self._contract.by_layer(KV_PAGES)[spec.cache_layer]
        indices = map(self._contract.all_states[cache].index, ATTENTION_INDICES)
        inputs = [qkv, rotary, *(self.tensors[name] for name in (cache, *indices)), sinks]
        inputs += [self.lookahead] if spec.looks_ahead else []
        names = ["heads", "kv_heads", "head_size", "scale", "window"]
        attributes = {name: getattr(spec, name) for name in names}
        attributes |= {"softcap": float(spec.softcap)} if spec.softcap else {}
        attributes |= {"bidirectional": 1} if spec.bidirectional else {}
        if spec.shares_kv:
            return self._node("SharedAttention", inputs, **attributes)
        return self._updating("TreeAttention", inputs, attributes, qkv, spec.width, [cache])

    def causal_conv(self, rows: Tensor, conv: CausalConv) -> Tensor:
        return self._recurrent(conv, [rows], {"activation": conv.spec.activation}, rows.shape[1])

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        return self._recurrent(rule, [qkv, gates], rule.spec.attributes, rule.spec.width)

    def selective_scan(
        self, qkv: Tensor, times: Tensor, gate: Tensor, scan: SelectiveScan
    ) -> Tensor:
        return self._recurrent(scan, [qkv, times, gate], scan.spec.attributes, scan.spec.width)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        shapes = [[rows.shape[0], rows.shape[1] // parts]] * parts
        return self._recorder.nodes("Split", [rows], shapes, axis=1, num_outputs=parts)

    def scale_parts(self, rows: Tensor, factors: Tensor) -> Tensor:
        def reshaped(values: Tensor, *sizes: int) -> Tensor:
            shape = self._recorder.constant(np.array([-1, *sizes], np.int64))
            result: Tensor = self._recorder.node(
                "Reshape", [values, shape], [rows.shape[0], *sizes]
            )
            return result

        width, parts = rows.shape[1], factors.shape[1]
        return reshaped(reshaped(rows, parts, width // parts) * reshaped(factors, parts, 1), width)

    def _node(
        self, op_type: str, inputs: list[Any], width: int = 0, /, **attributes: Any
    ) -> Tensor:
        """Emits a node in specc's domain. By default its output is as wide as its first input."""
        shape = [inputs[0].shape[0], width or inputs[0].shape[1]]
        result: Tensor = self._recorder.node(f"{DOMAIN}::{op_type}", inputs, shape, **attributes)
        return result

    def _recurrent(
        self, module: Recurrence, rows: list[Tensor], attributes: dict[str, Any], width: int
    ) -> Tensor:
        states = module.state_names
        inputs = [*(self.tensors[n] for n in ("updates", *states)), *rows, *module.parameters()]
        return self._updating(type(module).__name__, inputs, attributes, rows[0], width, states)

    def _updating(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        attributes: dict[str, Any],
        rows: Tensor,
        width: int,
        states: list[str],
    ) -> Tensor:
        """Emits a node whose outputs are `width` numbers for each row, and the updated states."""
        shapes = [(rows.shape[0], width), *(self.tensors[name].shape for name in states)]
        op_type = f"{DOMAIN}::{op_type}"
        outputs: list[Tensor] = self._recorder.nodes(op_type, inputs, shapes, **attributes)
        self.tensors.update(zip(states, outputs[1:], strict=True))
        return outputs[0]


def graph_of(source: Source) -> ir.Model:
    """Returns the fp32 graph of a whole model, as `specc export` writes it."""
    with torch.device("meta"):
        decoder = Decoder(source.architecture)
    contract = decoder_contract(source.architecture)
    return OnnxOperators(decoder, contract, source.open_weights()).trace()


def require_unedited(source: Source) -> None:
    """A compile reads only an export's weights and metadata, so it would lose an edited node."""
    if not isinstance(source, ExportedSource):
        return
    found, traced = (
        Counter(node.op_type for node in model.graph if node.op_type not in ("Cast", "Constant"))
        for model in (source.model, graph_of(source))
    )
    for op_type in (found - traced) | (traced - found):
        raise SpeccError(
            f"specc wrote {traced[op_type]} {op_type} nodes for {source.name}, but its graph has "
            f"{found[op_type]}; export the model again, and leave the graph as it is"
        )
