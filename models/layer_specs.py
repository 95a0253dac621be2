"""A typed description of each layer: its mixer, which reads earlier tokens, and its MLP."""

from typing import NamedTuple

from specc.models.architecture import Architecture


class AttentionSpec(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int
    softcap: float
    rope: int  # This is the part of the rotary table that the layer uses.
    cache_layer: int
    shares_kv: bool  # Such a layer computes only queries, and reads the cache of `cache_layer`.

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def head_counts(self) -> list[int]:
        """The numbers of query, key and value heads in the output of the qkv projection."""
        return [self.heads, *[0 if self.shares_kv else self.kv_heads] * 2]


class ConvSpec(NamedTuple):
    channels: int
    taps: int
    bias: bool
    activation: str


class DeltaSpec(NamedTuple):
    conv: ConvSpec
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    epsilon: float


class MlpSpec(NamedTuple):
    size: int
    gated: bool
    bias: bool
    output_gate: bool


class ExpertsSpec(NamedTuple):
    experts: int
    size: int
    chosen: int
    normalize: bool
    activation: str


class LayerSpec(NamedTuple):
    """A layer has a dense MLP, experts, or both."""

    mixer: AttentionSpec | ConvSpec | DeltaSpec
    mlp: MlpSpec | None
    experts: ExpertsSpec | None


def layer_spec(architecture: Architecture, layer: int) -> LayerSpec:
    own = architecture.of_layer(layer)
    mlp = MlpSpec(own.mlp_size, own.gated, own.mlp_bias, own.shared_expert_gate)
    if not (own.sparse and own.sparse[layer]):
        return LayerSpec(_mixer(own, layer), mlp, None)
    experts = ExpertsSpec(
        own.experts, own.expert_size, own.experts_per_token, own.normalize_experts, own.activation
    )
    return LayerSpec(_mixer(own, layer), mlp if own.shared_expert else None, experts)


def _mixer(own: Architecture, layer: int) -> AttentionSpec | ConvSpec | DeltaSpec:
    if own.mixer(layer) == "attention":
        return AttentionSpec(
            *(own.heads, own.kv_heads, own.head_size, own.scale, own.window(layer)),
            softcap=float(own.attention_softcap),
            rope=own.ropes[layer] if own.ropes else 0,
            cache_layer=own.kv_source(layer),
            shares_kv=own.shares_kv(layer),
        )
    conv = ConvSpec(own.conv_channels(layer), own.conv_taps, own.conv_bias, "none")
    if own.mixer(layer) == "conv":
        return conv
    sizes = own.delta_key_heads, own.delta_value_heads, own.delta_key_size, own.delta_value_size
    return DeltaSpec(conv._replace(activation="silu"), *sizes, float(own.norm_epsilon))
