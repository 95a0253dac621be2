"""Divides a target among ranks: its layers into stages, and a stage's heads and MLP into shards.

Each rank's share is written as a small model of its own, with its layers counted from 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from specc.compiler.sources.onnx.exported import read_tensor
from specc.models.architecture import Architecture
from specc.models.decoder import SHARDED_BY_INPUTS, SHARDED_BY_OUTPUTS
from specc.runtime.bundle.contract import (
    FEATURES_IN,
    FEATURES_OUT,
    Contract,
    decoder_contract,
    with_features,
)
from specc.runtime.engines.backends import CAPABILITIES
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_RANKS


@dataclass(frozen=True)
class Share:
    """The part of a target that one rank runs."""

    whole: Architecture
    layers: range
    shard: int = 0
    shards: int = 1
    all_feature_layers: Sequence[int] = ()  # They count within the whole target, and are sorted.

    @property
    def feature_layers(self) -> list[int]:
        own = range(self.layers.start, self._features_end)
        return [n - self.layers.start for n in self.all_feature_layers if n in own]

    @property
    def _features_end(self) -> int:
        """The last stage can also give the input of the last norm as a feature."""
        return self.layers.stop + (self.layers.stop == len(self.whole.layers))

    @property
    def has_embedding(self) -> bool:
        return self.layers.start == 0

    @property
    def has_head(self) -> bool:
        return self.layers.stop == len(self.whole.layers) and self.shard == 0

    @property
    def architecture(self) -> Architecture:
        stage, shards = self.whole.with_layers(self.layers), self.shards
        if shards == 1:
            return stage
        heads, kv_heads = stage.attention.heads // shards, stage.attention.kv_heads // shards
        shard = stage.with_attention(heads=heads, kv_heads=kv_heads)
        return shard.with_mlp(size=stage.mlp.size // shards)

    def contract(self, types: Mapping[str, str], head_tokens: Sequence[int]) -> Contract:
        ends = self.has_embedding, self.has_head
        earlier = sum(layer < self.layers.start for layer in self.all_feature_layers)
        plain = decoder_contract(self.architecture, types, *ends, head_tokens)
        return with_features(plain, self.whole.hidden_size, earlier, len(self.feature_layers))

    def cut(self, model: ir.Model, contract: Contract) -> None:
        """Cuts a whole graph down to this share. A shard's weights are valid, but not its graph."""
        if self.architecture != self.whole:
            _keep_layers(model, self, contract)
        if any(layer < self._features_end for layer in self.all_feature_layers):
            _give_features(model.graph, self, contract)
        if self.shards > 1:
            for value in model.graph.initializers.values():
                _keep_shard(value, self)


def divide(name: str, whole: Architecture, backend: str, stages: int, shards: int) -> list[Share]:
    """Returns each rank's share. Rank 0 is in the last stage, which has the fewest layers."""
    if not (stages >= 1 and shards >= 1 and stages * shards <= MAX_RANKS):
        raise SpeccError(f"--stages times --tensor-parallel must be from 1 to {MAX_RANKS}")
    if shards > 1 and not CAPABILITIES[backend].tensor_parallel:
        raise SpeccError("--tensor-parallel needs --backend torch; --stages works on any")
    attention, layers = whole.attention, len(whole.layers)
    if stages > 1 and (whole.layer_input_size or any(own.shares_kv for own in whole.attentions)):
        raise SpeccError(
            f"--stages cannot part the layers of {name}, which share embeddings or KV caches; "
            "use a --memory-budget"
        )
    obstacles = {
        "experts": whole.experts.count,
        "norms that span all heads": attention.joint_head_norms,
        "recurrent layers": whole.recurrent,
        "uneven layers": len({(*own.head_counts, own.head_size) for own in whole.attentions}) > 1,
        "value norms": attention.value_norm,
    }
    if shards > 1 and (obstacle := next(filter(obstacles.get, obstacles), None)):
        raise SpeccError(f"--tensor-parallel cannot divide the {obstacle} of {name}; use --stages")
    if stages > layers:
        raise SpeccError(f"{name} has {layers} layers, too few for --stages {stages}")
    counts = {
        "heads": attention.heads,
        "key-value heads": attention.kv_heads,
        "MLP columns": whole.mlp.size,
    }
    for what, count in counts.items():
        if count % shards:
            fitting = [n for n in range(1, 65) if not any(c % n for c in counts.values())]
            raise SpeccError(
                f"--tensor-parallel {shards} does not divide the {count} {what} of {name}; "
                f"use {' or '.join(map(str, fitting))}"
            )
    borders = [-(-stage * layers // stages) for stage in range(stages + 1)]
    return [
        Share(whole, range(borders[stage], borders[stage + 1]), shard, shards)
        for stage in (stages - 1, *range(stages - 1))
        for shard in range(shards)
    ]


def _keep_layers(model: ir.Model, share: Share, own: Contract) -> None:
    graph, layers = model.graph, share.layers
    if not share.has_head:
        result = _hidden_before(graph, layers.stop, len(share.whole.layers))
        result.name, result.shape = "hidden_out", ir.Shape(own.outputs["hidden_out"].shape)
        graph.outputs[0] = result
    if not share.has_embedding:
        graph.inputs.append(ir.val("hidden_in", ir.DataType.FLOAT, own.inputs["hidden_in"].shape))
        entering = _hidden_before(graph, layers.start, len(share.whole.layers))
        entering.replace_all_uses_with(graph.inputs[-1])

    whole = decoder_contract(share.whole)
    kept = [name for name, state in whole.states.items() if state.layer in layers]
    names = {name: name for name in (*own.inputs, *own.outputs)}
    for old, new in zip(kept, own.states, strict=True):
        names |= {old: new, whole.states[old].output: own.states[new].output}
    for values in (graph.outputs, graph.inputs):
        for value in list(values):
            if value.name in names:
                value.name = names[value.name]
            else:
                values.remove(value)
        passes.RemoveUnusedNodesPass()(model)
    for layer in layers:  # Rising order keeps a new name from clashing with an old one.
        for name in [name for name in graph.initializers if name.startswith(f"layers.{layer}.")]:
            graph.initializers[name].name = f"layers.{layer - layers.start}.{name.split('.', 2)[2]}"


def _give_features(graph: ir.Graph, share: Share, own: Contract) -> None:
    parts = [_hidden_before(graph, layer, len(share.layers)) for layer in share.feature_layers]
    if earlier := own.inputs.get(FEATURES_IN):
        graph.inputs.append(ir.val(FEATURES_IN, ir.DataType.FLOAT, earlier.shape))
        parts.insert(0, graph.inputs[-1])
    features = ir.val(FEATURES_OUT, ir.DataType.FLOAT, own.outputs[FEATURES_OUT].shape)
    graph.append(ir.node("Concat", parts, {"axis": 1}, outputs=[features]))
    graph.outputs.insert(1, features)


def _hidden_before(graph: ir.Graph, layer: int, layers: int) -> ir.Value:
    name = f"layers.{layer}.attention_norm.weight" if layer < layers else "norm.weight"
    weights = graph.initializers
    (first,) = (weights.get(name) or weights[f"layers.{layer}.qkv.weight"]).consumers()
    source = first.inputs[0]
    if layer == layers and source and (scored_rows := source.producer()):
        source = scored_rows.inputs[0]
    assert source is not None
    return source


def sharded_axis(name: str, architecture: Architecture) -> tuple[int, list[int]] | None:
    """Returns the axis that tensor parallelism divides in a weight, and its sections' borders.

    Each section is divided by itself, so that a shard has its own queries, keys and values.
    """
    *_, module, kind = f".{name}".split(".")
    if module in SHARDED_BY_OUTPUTS:
        own = architecture.attention
        borders = [own.width, own.width + own.kv_heads * own.head_size]
        return 0, borders if module == "qkv" else []
    return (1, []) if module in SHARDED_BY_INPUTS and kind == "weight" else None


def _keep_shard(value: ir.Value, share: Share) -> None:
    if not ((tensor := value.const_value) and (cut := sharded_axis(str(value.name), share.whole))):
        return
    (axis, borders), shape = cut, list(tensor.shape.numpy())
    sections = np.split(np.arange(shape[axis]), borders)
    kept = np.concatenate([np.split(section, share.shards)[share.shard] for section in sections])
    shape[axis] = len(kept)

    def read() -> ir.TensorProtocol:
        return ir.Tensor(read_tensor(tensor).numpy().take(kept, axis))

    value.shape = ir.Shape(shape)
    value.const_value = ir.LazyTensor(read, tensor.dtype, value.shape, name=value.name)
