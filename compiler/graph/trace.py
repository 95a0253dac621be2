"""Traces the decoder into an ONNX graph that follows the engine contract."""

import logging
import warnings
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, cast

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from specc.compiler.sources.base import Source
from specc.compiler.sources.head import HeadSource
from specc.compiler.sources.onnx.exported import ExportedSource
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder, Experts, HeadNorms, Softcap
from specc.models.draft_head import DraftHead
from specc.models.heads import Head, make_head
from specc.models.recurrent import CausalConv, DeltaRule, GatedDeltaNet, Recurrence, Tensors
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

_EXAMPLE_SIZE = 3  # torch.export would take a size of 0 or 1 for a constant


class _HeadNormsNode(HeadNorms):
    def forward(self, qkv: Tensor) -> Tensor:
        sizes = {
            "heads": self.counts[0],
            "kv_heads": self.counts[1],
            "epsilon": self.query.eps or 0.0,
        }
        weights = [norm.weight for norm in (self.query, self.key, self.value) if norm]
        return _node("HeadNorms", [qkv, *weights], sizes)


class _SoftcapNode(Softcap):
    def forward(self, values: Tensor) -> Tensor:
        return _node("Softcap", [values], {"cap": self.cap})


class _ExpertsNode(Experts):
    def forward(self, normed: Tensor, router_logits: Tensor) -> Tensor:
        sizes, weights = self.architecture, [self.gate.weight, self.up.weight, self.down.weight]
        attributes = {
            "chosen": sizes.experts_per_token,
            "normalize": 1 if sizes.normalize_experts else 0,
            "activation": sizes.activation,
        }
        return _node("Experts", [normed, router_logits, *weights], attributes)


class _CausalConvNode(CausalConv):
    def forward(self, tensors: Tensors, rows: Tensor) -> Tensor:
        inputs = [rows, *self.parameters()]
        attributes = {"activation": self.activation}
        return _recurrence("CausalConv", self, tensors, inputs, attributes, rows.shape[1])


class _DeltaRuleNode(DeltaRule):
    def forward(self, tensors: Tensors, qkv: Tensor, gates: Tensor) -> Tensor:
        names = ("key_heads", "value_heads", "key_size", "value_size")
        sizes = {name: getattr(self.sizes, f"delta_{name}") for name in names}
        inputs = [qkv, gates, self.log_rate, self.time_bias, self.gain]
        attributes = sizes | {"epsilon": float(self.sizes.norm_epsilon)}
        width = sizes["value_heads"] * sizes["value_size"]
        return _recurrence("DeltaRule", self, tensors, inputs, attributes, width)


def _recurrence(
    op_type: str,
    module: Recurrence,
    tensors: Tensors,
    inputs: list[Tensor],
    attributes: dict[str, Any],
    width: int,
) -> Tensor:
    """Its updated states take the place of the old ones among the tensors."""
    states = [tensors[name] for name in module.state_names]
    result, *updated = torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op_type}",
        [tensors["updates"], *states, *inputs],
        attributes,
        dtypes=[inputs[0].dtype, *(state.dtype for state in states)],
        shapes=[[inputs[0].shape[0], width], *(state.shape for state in states)],
        version=1,
    )
    cast(dict[str, Tensor], tensors).update(zip(module.state_names, updated, strict=True))
    return result


def _node(op_type: str, inputs: list[Tensor], attributes: dict[str, Any]) -> Tensor:
    """One of our operators, whose output is like its first input."""
    name, like = f"{DOMAIN}::{op_type}", inputs[0]
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=like.dtype, shape=like.shape, version=1
    )


def _split(rows: Tensor, count: int) -> Sequence[Tensor]:
    """The exporter would make a sequence of it, which TensorRT lacks."""
    shapes = [[rows.shape[0], rows.shape[1] // count]] * count
    attributes: dict[str, Any] = {"axis": 1, "num_outputs": count}
    return torch.onnx.ops.symbolic_multi_out(
        "Split", [rows], attributes, dtypes=[rows.dtype] * count, shapes=shapes
    )


class _Traced(torch.nn.Module):
    def __init__(self, decoder: Decoder, contract: Contract) -> None:
        super().__init__()
        self.contract = contract
        self.decoder = decoder
        architecture = decoder.architecture
        for index, layer in enumerate(self.decoder.layers):
            if layer.recurrent:
                layer.recurrent.conv = _CausalConvNode(architecture, index)
                if isinstance(layer.recurrent, GatedDeltaNet):
                    layer.recurrent.delta = _DeltaRuleNode(architecture, index)
            elif architecture.head_norms:
                layer.head_norms = _HeadNormsNode(layer.sizes, architecture.shares_kv(index))
            if architecture.is_sparse(index):
                layer.experts = _ExpertsNode(architecture)
        if isinstance(decoder, Head):
            decoder.split = _split
        if architecture.logit_softcap:
            self.decoder.softcap = _SoftcapNode(architecture.logit_softcap)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        tensors = dict(zip(self.contract.graph_inputs, inputs, strict=True))
        outputs = self.decoder(tensors, partial(self._attend, tensors))
        states = [tensors[name] for name in self.contract.states]
        return [*(outputs[name] for name in self.contract.outputs), *states]

    def _attend(
        self, tensors: dict[str, Tensor], layer: int, qkv: Tensor, rotary: Tensor
    ) -> Tensor:
        sizes = self.decoder.layers[layer].sizes
        name = self.contract.by_layer(KV_PAGES)[sizes.kv_source(layer)]
        state, cache = self.contract.all_states[name], tensors[name]
        inputs = [qkv, rotary, cache, *(tensors[state.index(own)] for own in ATTENTION_INDICES)]
        attributes: dict[str, Any] = {
            "heads": sizes.heads,
            "kv_heads": sizes.kv_heads,
            "head_size": sizes.head_size,
            "scale": sizes.scale,
            "window": sizes.window(layer),
            **({"softcap": float(cap)} if (cap := sizes.attention_softcap) else {}),
        }
        if sizes.shares_kv(layer):
            return _node("SharedAttention", inputs, attributes)
        output, tensors[name] = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::TreeAttention",
            inputs,
            attributes,
            dtypes=[qkv.dtype, cache.dtype],
            shapes=[[qkv.shape[0], sizes.heads * sizes.head_size], cache.shape],
            version=1,
        )
        return output


def graph_of(source: Source) -> ir.Model:
    """A new copy of our graph, with fp32 weights that are read only when asked for."""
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
    module.to_empty(device="cpu")  # never read or written, so it takes no memory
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
    passes.ClearMetadataAndDocStringPass()(model)  # stack traces, which hold absolute paths
    for value in model.graph.initializers.values():
        value.const_value = None
    return model
