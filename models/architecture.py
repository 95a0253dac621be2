"""The sizes and choices that define a decoder, whichever family or file it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

BY_LAYER = ("windows", "ropes", "sparse")


class UnsupportedModelError(ValueError):
    """A model is malformed, or asks for something that the decoder does not implement."""


@dataclass(frozen=True)
class Architecture:
    """The defaults are Llama's. A new field needs one, since older bundles and exports lack it."""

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
    rope_theta: float | None = None  # for the record: the rotary table is one of the weights
    rotary_size: int | None = None  # how much of a head turns, if not all
    learned_positions: bool = False
    windows: tuple[int, ...] = ()  # by layer: the most positions that a row sees, or 0 for all
    # The widest window, if the windowed layers have pages of their own, which are freed behind it.
    pooled_window: int = 0
    norm: Literal["rms", "layer"] = "rms"
    head_norms: bool = False  # on each query and key
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    ropes: tuple[int, ...] = ()  # by layer: which of the rotary table's parts it uses
    rope_count: int = 1
    attention_scale: float | None = None  # if not 1 / sqrt(head_size)
    attention_softcap: float = 0.0  # scores become cap * tanh(score / cap), unless it is 0
    logit_softcap: float = 0.0
    pre_norms: bool = True  # before attention and the MLP
    post_norms: bool = False  # after each, before it joins the residual
    joint_head_norms: bool = False  # the head norms span all queries, and all keys
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    normalize_experts: bool = True  # whether the chosen experts' weights add up to 1
    sparse: tuple[bool, ...] = ()  # by layer: whether it has experts, in place of the MLP
    shared_expert: bool = False  # or beside it
    # These are folded into the weights as a checkpoint is read, and cost nothing afterwards.
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    norm_offset: float = 0.0  # is added to each norm's weight

    def __post_init__(self) -> None:
        for name in BY_LAYER:
            object.__setattr__(self, name, tuple(getattr(self, name)))  # JSON gives a list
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
        if self.heads % self.kv_heads:
            raise UnsupportedModelError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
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

    def rope(self, layer: int) -> int:
        return self.ropes[layer] if self.ropes else 0

    def is_sparse(self, layer: int) -> bool:
        return bool(self.sparse) and self.sparse[layer]

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5 if self.attention_scale is None else self.attention_scale)

    def with_layers(self, kept: Sequence[int]) -> Self:
        entries = {name: getattr(self, name) for name in BY_LAYER}
        cut: dict[str, Any] = {
            name: own and [own[n] for n in kept] for name, own in entries.items()
        }
        return replace(self, layers=len(kept), **cut)
