"""Traces the decoder into an ONNX graph that follows the engine contract."""

import logging
import warnings
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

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

_EXAMPLE_SIZE = 3  # torch.export would take a size of 0 or 1 for a constant.


class _OnnxOperators(Operators):
    """Emits a node in specc's domain for each operator that standard ONNX lacks.

    The others trace to standard nodes. Each updated state replaces the old one in `tensors`.
    """

    def __init__(self, tensors: Tensors, contract: Contract) -> None:
        super().__init__(tensors)
        self._contract = contract

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        spec, inputs = experts.spec, [value_of(rows), router_logits, *experts.parameters()]
        routing = {"chosen": spec.chosen, "normalize": int(spec.normalize)}
        return plus(residual, _node("Experts", inputs, **routing, activation=spec.activation))

    def head_norms(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        (heads, kv_heads, _), inputs = norms.spec.head_counts, [qkv, *norms.parameters()]
        return _node("HeadNorms", inputs, heads=heads, kv_heads=kv_heads, epsilon=norms.epsilon)

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        return _node("Softcap", [values], cap=cap)

    def attention(self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec) -> Tensor:
        cache = self._contract.by_layer(KV_PAGES)[spec.cache_layer]
        indices = map(self._contract.all_states[cache].index, ATTENTION_INDICES)
        inputs = [qkv, rotary, *(self.tensors[name] for name in (cache, *indices))]
        names = ["heads", "kv_heads", "head_size", "scale", "window"]
        attributes = {name: getattr(spec, name) for name in names}
        attributes |= {"softcap": spec.softcap} if spec.softcap else {}
        if spec.shares_kv:
            return _node("SharedAttention", inputs, **attributes)
        return self._updating("TreeAttention", inputs, attributes, qkv, spec.width, [cache])

    def causal_conv(self, rows: Tensor, conv: CausalConv) -> Tensor:
        return self._recurrent(conv, [rows], {"activation": conv.spec.activation}, rows.shape[1])

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        attributes = {name: size for name, size in rule.spec._asdict().items() if name != "conv"}
        width = rule.spec.value_heads * rule.spec.value_size
        return self._recurrent(rule, [qkv, gates], attributes, width)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        """The exporter would emit a sequence type for `chunk`, and TensorRT has none."""
        shapes = [[rows.shape[0], rows.shape[1] // parts]] * parts
        attributes: dict[str, Any] = {"axis": 1, "num_outputs": parts}
        return torch.onnx.ops.symbolic_multi_out(
            "Split", [rows], attributes, dtypes=[rows.dtype] * parts, shapes=shapes
        )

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
        before = [self.tensors[name] for name in states]
        result, *after = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{op_type}",
            inputs,
            attributes,
            dtypes=[rows.dtype, *(state.dtype for state in before)],
            shapes=[[rows.shape[0], width], *(state.shape for state in before)],
            version=1,
        )
        self.tensors.update(zip(states, after, strict=True))
        return result


def _node(op_type: str, inputs: list[Tensor], **attributes: Any) -> Tensor:
    """Emits a node whose output has the type and shape of its first input."""
    name, like = f"{DOMAIN}::{op_type}", inputs[0]
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=like.dtype, shape=like.shape, version=1
    )


class _Traced(torch.nn.Module):
    def __init__(self, decoder: Decoder, contract: Contract) -> None:
        super().__init__()
        self.contract = contract
        self.decoder = decoder

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        named = dict(zip(self.contract.graph_inputs, inputs, strict=True))
        operators = _OnnxOperators(named, self.contract)
        outputs = self.decoder(named, operators)
        states = [operators.tensors[name] for name in self.contract.states]
        return [*(outputs[name] for name in self.contract.outputs), *states]


def graph_of(source: Source) -> ir.Model:
    """Returns a new copy of a source's graph. Its fp32 weights are read only when asked for."""
    if isinstance(source, ExportedSource):
        return source.model.clone()
    architecture, read_weight = source.architecture, source.open_weights()
    # Neither the family's name nor its rope shapes the graph, so these models can share a trace.
    architecture = replace(architecture, family="", rope_theta=None)
    head = (source.design, len(source.head_tokens)) if isinstance(source, HeadSource) else (None, 0)
    model = _export_without_weights(architecture, *head).clone()
    for value in list(model.graph.initializers.values()):
        assert value.name is not None and value.shape is not None
        value.name = value.name.removeprefix("decoder.")
        read = partial(lambda name: ir.Tensor(read_weight(name).numpy()), value.name)
        value.const_value = ir.LazyTensor(read, ir.DataType.FLOAT, value.shape, name=value.name)
    return model


def require_runnable(graph: ir.Graph, operators: Container[tuple[str, str]], backend: str) -> None:
    for node in graph:
        if (node.domain, node.op_type) not in operators:
            raise SpeccError(
                f"{backend} cannot run the {node.op_type} node {node.name}; "
                "export the model again, and leave the graph as it is"
            )


@lru_cache(maxsize=64)
def _export_without_weights(
    architecture: Architecture, head: DraftHead | None, scored_tokens: int
) -> ir.Model:
    contract = decoder_contract(architecture, head_tokens=range(scored_tokens))
    if head:
        contract = as_draft_head(contract, architecture.hidden_size, head)
    specs = contract.graph_inputs.values()
    dims = {n: torch.export.Dim(n) for spec in specs for n in spec.shape if isinstance(n, str)}
    sizes = dict.fromkeys(dims, _EXAMPLE_SIZE)
    examples = [torch.empty(s.resolve(sizes), dtype=getattr(torch, s.dtype)) for s in specs]
    dynamic = [{i: dims[n] for i, n in enumerate(s.shape) if isinstance(n, str)} for s in specs]
    with torch.device("meta"):
        decoder = make_head(architecture, head, scored_tokens) if head else Decoder(architecture)
        module = _Traced(decoder, contract).eval()
    module.to_empty(device="cpu")  # The weights are never touched, so they take no memory.
    # The exporter's notices are about its own internals and optional packages.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            (examples,),
            dynamic_shapes=(dynamic,),
            input_names=list(contract.graph_inputs),
            output_names=list(contract.graph_outputs),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model: ir.Model = program.model
    model.ir_version = IR_VERSION
    passes.ClearMetadataAndDocStringPass()(model)  # Its stack traces hold absolute paths.
    for value in model.graph.initializers.values():
        value.const_value = None
    return model
