"""The sizes and choices that define a decoder, whichever family or file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from typing_extensions import Self

Mixer = Literal["attention", "delta", "conv"]  # A layer's mixer reads the earlier tokens.
# These sizes can differ between layers. Each then has a field that lists it by layer.
_UNEVEN = {"head_size": "head_sizes", "kv_heads": "kv_head_counts", "mlp_size": "mlp_sizes"}
BY_LAYER = ("windows", "ropes", "sparse", "mixers", "kv_sources", *_UNEVEN.values())


class UnsupportedModelError(ValueError):
    """A model is malformed, or asks for something that the decoder does not implement."""


@dataclass(frozen=True)
class Architecture:
    """A model as manifests and exports store it. `layer_spec` gives a typed view of one layer.

    Each tuple has an entry for every layer, or is empty if it does not apply. The defaults are
    Llama's. A new field needs a default, since older bundles and exports lack that field.
    """

    family: str
    vocab_size: int
    context_length: int
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    rope_theta: float | None = None  # It is only a record, as the rotary table is a weight.
    rotary_size: int | None = None  # RoPE rotates this much of a head, or by default all of it.
    learned_positions: bool = False
    windows: tuple[int, ...] = ()  # A window of 0 means full attention.
    pooled_window: int = 0  # If set, windowed layers free their pages this far behind the text.
    norm: Literal["rms", "layer"] = "rms"
    head_norms: bool = False  # Each query and key has an RMS norm.
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    ropes: tuple[int, ...] = ()  # Each layer uses one of the rotary table's `rope_count` parts.
    rope_count: int = 1
    attention_scale: float | None = None  # The default is 1 / sqrt(head_size).
    attention_softcap: float = 0.0  # If set, scores become cap * tanh(score / cap).
    logit_softcap: float = 0.0
    pre_norms: bool = True  # The mixer and the MLP each have a norm on their input.
    post_norms: bool = False  # Each has a norm on its output, before the residual is added.
    joint_head_norms: bool = False  # One head norm spans all queries, and one all keys.
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    normalize_experts: bool = True  # The chosen experts' weights add up to 1.
    sparse: tuple[bool, ...] = ()  # A sparse layer has experts in place of the dense MLP.
    shared_expert: bool = False  # A sparse layer keeps the dense MLP too.
    shared_expert_gate: bool = False  # Each token scales that MLP's output.
    expert_norms: bool = False  # The router, the experts and that MLP have norms of their own.
    output_gate: bool = False  # A sigmoid gate multiplies attention's output.
    mixers: tuple[Mixer, ...] = ()  # It is empty unless some layers are recurrent.
    conv_taps: int = 0  # A delta layer has a convolution too.
    conv_bias: bool = False
    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_size: int = 0
    delta_value_size: int = 0
    head_sizes: tuple[int, ...] = ()
    kv_head_counts: tuple[int, ...] = ()
    mlp_sizes: tuple[int, ...] = ()
    kv_sources: tuple[int | None, ...] = ()  # A layer may read this other layer's KV cache.
    keys_as_values: bool = False  # In layers without a window, one matrix gives keys and values.
    value_norm: bool = False
    layer_input_size: int = 0  # Each layer gets its own embedding of the token, of this size.
    layer_scales: bool = False  # A learnt number multiplies each layer's output.
    # These are folded into the weights as a checkpoint is read, and cost nothing afterwards.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # It is added to each norm's weight.

    def __post_init__(self) -> None:
        for name in BY_LAYER:
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON gives a list.
            if name != "windows" and len(getattr(self, name)) not in (0, self.layers):
                raise UnsupportedModelError(f"{name} must have an entry for each layer")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float) and not (
                type(value) in (int, field.type) and (value > 0 or value == field.default)
            ):
                raise UnsupportedModelError(f"{field.name} must be positive, not {value!r}")
        if not self.scale > 0:
            raise UnsupportedModelError(f"the attention's scale must be positive, not {self.scale}")
        if any(self.sparse) and not 0 < self.experts_per_token <= self.experts:
            raise UnsupportedModelError(
                f"a token cannot use {self.experts_per_token} of {self.experts} experts"
            )
        for count in (self.kv_heads, *self.kv_head_counts):
            if self.heads % count:
                raise UnsupportedModelError(
                    f"{self.heads} attention heads cannot share {count} key-value heads evenly"
                )
        if "delta" in self.mixers and self.delta_value_heads % self.delta_key_heads:
            raise UnsupportedModelError(
                f"{self.delta_value_heads} value heads cannot share {self.delta_key_heads} keys"
            )
        if self.rotary_width % 2 or not 0 < self.rotary_width <= self.head_size:
            raise UnsupportedModelError(f"rope cannot turn {self.rotary_width} of {self.head_size}")
        if len(self.windows) not in (0, self.layers) or not all(
            type(window) is int and window >= 0 for window in self.windows
        ):
            raise UnsupportedModelError(f"the sliding windows {self.windows} do not fit the layers")

    @property
    def rotary_width(self) -> int:
        return self.head_size if self.rotary_size is None else self.rotary_size

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0

    def mixer(self, layer: int) -> Mixer:
        return self.mixers[layer] if self.mixers else "attention"

    def conv_channels(self, layer: int) -> int:
        if self.mixer(layer) == "conv":
            return self.hidden_size
        keys = self.delta_key_heads * self.delta_key_size
        return 2 * keys + self.delta_value_heads * self.delta_value_size

    def shares_kv(self, layer: int) -> bool:
        return bool(self.kv_sources) and self.kv_sources[layer] is not None

    def kv_source(self, layer: int) -> int:
        source = self.kv_sources[layer] if self.kv_sources else None
        return layer if source is None else source

    def of_layer(self, layer: int) -> Self:
        """Returns a copy with that layer's head size, key-value heads and MLP size."""
        listed = {size: getattr(self, name) for size, name in _UNEVEN.items()}
        own: dict[str, Any] = {size: sizes[layer] for size, sizes in listed.items() if sizes}
        return replace(self, **own) if own else self

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5 if self.attention_scale is None else self.attention_scale)

    def with_layers(self, kept: Sequence[int]) -> Self:
        entries = {name: getattr(self, name) for name in BY_LAYER}
        cut: dict[str, Any] = {
            name: own and [own[n] for n in kept] for name, own in entries.items()
        }
        return replace(self, layers=len(kept), **cut)
