"""Describes a decoder, whichever family or file it came from. The runtime reads it too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

from typing_extensions import Self

from specc.models.layer_specs import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec


class UnsupportedModelError(ValueError):
    """A model is malformed, or asks for something that the decoder does not implement."""


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's layers, and what they have in common. The defaults are Llama's.

    A family starts from `uniform`, and changes that with the `with_` methods.
    """

    family: str
    vocab_size: int
    context_length: int
    hidden_size: int
    norm_epsilon: float
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    # The config states these for the whole model. A layer may differ from them, or lack them.
    attention: AttentionSpec
    mlp: MlpSpec
    # A pipeline stage keeps these two from the whole model, since all stages get the same batch.
    recurrent: bool = False  # Some layers are recurrent.
    pooled_window: int = 0  # If set, windowed layers free their pages this far behind the text.
    rope_theta: float | None = None  # It is only a record, as the rotary table is a weight.
    rotary_size: int | None = None  # RoPE rotates this much of a head, or by default all of it.
    rope_count: int = 1  # The rotary table has this many parts.
    learned_positions: bool = False
    norm: Literal["rms", "layer"] = "rms"
    pre_norms: bool = True  # The mixer and the MLP each have a norm on their input.
    post_norms: bool = False  # Each has a norm on its output, before the residual is added.
    layer_input_size: int = 0  # Each layer gets its own embedding of the token, of this size.
    layer_scales: bool = False  # A learnt number multiplies each layer's output.
    streams: int = 1  # With more residual streams, hyper-connections take the norms' place.
    stream_rank: int = 0  # The rank of the gate with which those mix the streams.
    logit_softcap: float = 0.0
    takes_images: bool = False  # A call may give some rows embeddings in place of their tokens'.
    rotates_images: bool = False  # It then gives those rows their rotations too.
    # These are folded into the weights as a checkpoint is read, and cost nothing afterwards.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # It is added to each norm's weight.

    @classmethod
    def uniform(cls, layers: int, attention: AttentionSpec, mlp: MlpSpec, **others: Any) -> Self:
        if not (type(layers) is int and layers > 0):
            raise UnsupportedModelError(f"layers must be positive, not {layers!r}")
        alike = (LayerSpec(attention, mlp),) * layers
        return cls(layers=alike, attention=attention, mlp=mlp, **others)

    def __post_init__(self) -> None:
        numbered = (_with_attention(layer, layer=n) for n, layer in enumerate(self.layers))
        object.__setattr__(self, "layers", tuple(numbered))
        parts = (part for layer in self.layers for part in vars(layer).values())
        for part in filter(None, (self, self.attention, self.mlp, *parts)):
            _check(part)
        if self.rotary_width % 2 or not 0 < self.rotary_width <= self.attention.head_size:
            raise UnsupportedModelError(
                f"RoPE cannot rotate {self.rotary_width} of a head of {self.attention.head_size}"
            )

    @property
    def rotary_width(self) -> int:
        return self.attention.head_size if self.rotary_size is None else self.rotary_size

    @property
    def residual_width(self) -> int:
        """The width of what one layer passes to the next."""
        return self.streams * self.hidden_size

    @property
    def head_weight(self) -> str:
        """The name of the weight that gives the logits."""
        return "embedding.weight" if self.tied_embeddings else "head.weight"

    @cached_property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Each layer's attention. The config's stands in for a recurrent layer."""
        mixers = (layer.mixer for layer in self.layers)
        return tuple(own if isinstance(own, AttentionSpec) else self.attention for own in mixers)

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(attention.window for attention in self.attentions)

    @cached_property
    def experts(self) -> ExpertsSpec:
        """The experts of any layer that has some, since all are alike. Their count may be 0."""
        return next((own.experts for own in self.layers if own.experts), ExpertsSpec(0, 0, 0))

    def with_attention(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed in every layer's attention."""
        layers = tuple(_with_attention(layer, **changes) for layer in self.layers)
        return replace(self, attention=replace(self.attention, **changes), layers=layers)

    def with_mlp(self, **changes: Any) -> Self:
        """Returns a copy with these fields changed in every dense MLP."""
        mlps = [layer.mlp and replace(layer.mlp, **changes) for layer in self.layers]
        return replace(self.with_each("mlp", mlps), mlp=replace(self.mlp, **changes))

    def with_each(self, part: Literal["mixer", "mlp"], specs: Sequence[Any]) -> Self:
        """Returns a copy in which each layer has its own entry of `specs` as that part."""
        layers = (replace(layer, **{part: own}) for layer, own in self._paired(f"{part}s", specs))
        return replace(self, layers=tuple(layers))

    def with_each_attention(self, field: str, values: Sequence[Any]) -> Self:
        """Returns a copy in which each layer's attention has its own entry of `values`."""
        pairs = self._paired(f"{field}s", values)
        return replace(self, layers=tuple(_with_attention(own, **{field: v}) for own, v in pairs))

    def with_experts(self, experts: ExpertsSpec, sparse: Sequence[bool], shared: bool) -> Self:
        """Gives the `sparse` layers experts, in place of their MLP, or beside it if `shared`."""
        layers = (
            LayerSpec(layer.mixer, layer.mlp if shared else None, experts) if is_sparse else layer
            for layer, is_sparse in self._paired("sparse", sparse)
        )
        return replace(self, layers=tuple(layers))

    def with_layers(self, kept: Iterable[int]) -> Self:
        return replace(self, layers=tuple(self.layers[layer] for layer in kept))

    def _paired(self, what: str, values: Sequence[Any]) -> Iterable[tuple[LayerSpec, Any]]:
        if len(values) != len(self.layers):
            raise UnsupportedModelError(f"{what} must have an entry for each layer")
        return zip(self.layers, values, strict=True)


def _with_attention(spec: LayerSpec, /, **changes: Any) -> LayerSpec:
    if not isinstance(spec.mixer, AttentionSpec):
        return spec
    return replace(spec, mixer=replace(spec.mixer, **changes))


def _check(part: Any) -> None:
    for field in fields(part):
        value = getattr(part, field.name)
        if field.type in (int, float) and not (
            type(value) in (int, field.type) and (value > 0 or value == field.default)
        ):
            name = "sliding windows" if field.name == "window" else field.name
            owner = type(part).__name__.removesuffix("Spec").lower()
            raise UnsupportedModelError(f"the {owner} {name} must be positive, not {value!r}")
    match part:
        case AttentionSpec(scale=scale) if not scale > 0:
            raise UnsupportedModelError(f"the attention's scale must be positive, not {scale}")
        case AttentionSpec(heads, kv_heads) if heads % kv_heads:
            raise UnsupportedModelError(
                f"{heads} attention heads cannot share {kv_heads} key-value heads evenly"
            )
        case MlpSpec(activation="relu2", gated=True):
            raise UnsupportedModelError("relu2 is not implemented in a gated MLP")
        case DeltaSpec(key_heads, value_heads) if value_heads % key_heads:
            raise UnsupportedModelError(f"{value_heads} value heads cannot share {key_heads} keys")
        case ExpertsSpec(count, chosen) if chosen > count:
            raise UnsupportedModelError(f"a token cannot use {chosen} of {count} experts")
