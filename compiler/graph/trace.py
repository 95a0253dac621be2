"""Traces the decoder into an ONNX graph that follows the engine contract."""

from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from specc.compiler.graph.symbols import Recorder, Symbol
from specc.compiler.sources.base import Source
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.onnx.exported import ExportedSource
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder
from specc.models.draft_head import DraftHead
from specc.models.heads import make_head
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Experts, HeadNorms, Operators, Rows, plus, value_of
from specc.models.recurrent import CausalConv, DeltaRule, Recurrence, Tensors
from specc.runtime.bundle.contract import (
    ATTENTION_INDICES,
    KV_PAGES,
    Contract,
    as_draft_head,
    decoder_contract,
)
from specc.runtime.errors import SpeccError

IR_VERSION, OPSET = 11, 23
DOMAIN = "specc"


class _OnnxOperators(Operators):
    """Emits a node in specc's domain for each operator that standard ONNX lacks.

    The others trace to standard nodes. Each updated state replaces the old one in `tensors`.
    """

    def __init__(self, tensors: Tensors, contract: Contract, recorder: Recorder) -> None:
        super().__init__(tensors)
        self._contract, self._recorder = contract, recorder

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        spec, inputs = experts.spec, [value_of(rows), router_logits, *experts.parameters()]
        routing = {"chosen": spec.chosen, "normalize": int(spec.normalize)}
        return plus(residual, self._node("Experts", inputs, **routing, activation=spec.activation))

    def head_norms(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        (heads, kv_heads, _), inputs = norms.spec.head_counts, [qkv, *norms.parameters()]
        return self._node(
            "HeadNorms", inputs, heads=heads, kv_heads=kv_heads, epsilon=norms.epsilon
        )

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        return self._node("Softcap", [values], cap=cap)

    def attention(self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec) -> Tensor:
        cache = self._contract.by_layer(KV_PAGES)[spec.cache_layer]
        indices = map(self._contract.all_states[cache].index, ATTENTION_INDICES)
        inputs = [qkv, rotary, *(self.tensors[name] for name in (cache, *indices))]
        names = ["heads", "kv_heads", "head_size", "scale", "window"]
        attributes = {name: getattr(spec, name) for name in names}
        attributes |= {"softcap": float(spec.softcap)} if spec.softcap else {}
        if spec.shares_kv:
            return self._node("SharedAttention", inputs, **attributes)
        return self._updating("TreeAttention", inputs, attributes, qkv, spec.width, [cache])

    def causal_conv(self, rows: Tensor, conv: CausalConv) -> Tensor:
        return self._recurrent(conv, [rows], {"activation": conv.spec.activation}, rows.shape[1])

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        names = ["key_heads", "value_heads", "key_size", "value_size"]
        attributes = {name: getattr(rule.spec, name) for name in names}
        attributes["epsilon"] = float(rule.spec.epsilon)
        return self._recurrent(rule, [qkv, gates], attributes, rule.spec.width)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        shapes = [[rows.shape[0], rows.shape[1] // parts]] * parts
        return self._recorder.nodes("Split", [rows], shapes, axis=1, num_outputs=parts)

    def _node(self, op_type: str, inputs: list[Tensor], **attributes: Any) -> Tensor:
        result: Tensor = self._recorder.node(f"{DOMAIN}::{op_type}", inputs, **attributes)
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
        inputs: list[Tensor],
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
    """Returns a new copy of a source's graph. Its fp32 weights are read only when asked for."""
    if isinstance(source, ExportedSource):
        return source.model.clone()
    read_weight = source.open_weights()
    head = (source.design, len(source.head_tokens)) if isinstance(source, HeadSource) else (None, 0)
    model = _trace(source.architecture, *head)
    for name, value in model.graph.initializers.items():
        assert value.shape is not None
        read = partial(lambda name: ir.Tensor(read_weight(name).numpy()), name)
        value.const_value = ir.LazyTensor(read, ir.DataType.FLOAT, value.shape, name=name)
    return model


def require_runnable(graph: ir.Graph, operators: Container[tuple[str, str]], backend: str) -> None:
    for node in graph:
        if (node.domain, node.op_type) not in operators:
            raise SpeccError(
                f"{backend} cannot run the {node.op_type} node {node.name}; "
                "export the model again, and leave the graph as it is"
            )


def _trace(architecture: Architecture, head: DraftHead | None, scored_tokens: int) -> ir.Model:
    contract = decoder_contract(architecture, head_tokens=range(scored_tokens))
    if head:
        contract = as_draft_head(contract, architecture.hidden_size, head)
    with torch.device("meta"):
        decoder = make_head(architecture, head, scored_tokens) if head else Decoder(architecture)
    inputs = {
        name: ir.val(name, ir.DataType.from_numpy(np.dtype(spec.dtype)), spec.shape)
        for name, spec in contract.graph_inputs.items()
    }
    opsets = {"": OPSET, DOMAIN: 1}
    graph = ir.Graph([*inputs.values()], [], nodes=[], opset_imports=opsets, name="main_graph")
    recorder = Recorder(graph, decoder)
    symbols: dict[str, Any] = {name: Symbol(recorder, value) for name, value in inputs.items()}
    operators = _OnnxOperators(symbols, contract, recorder)
    results = decoder(symbols, operators)
    results |= {state.output: operators.tensors[name] for name, state in contract.states.items()}
    for name in contract.graph_outputs:
        results[name].value.name = name
        graph.outputs.append(results[name].value)
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="specc")
    passes.RemoveUnusedNodesPass()(model)
    return model
