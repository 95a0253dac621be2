"""A typed description of one layer: its mixer, which reads earlier tokens, and its MLP."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    qkv_bias: bool = False
    out_bias: bool = False
    stated_scale: float | None = None  # The default is 1 / sqrt(head_size).
    softcap: float = 0.0  # If set, scores become softcap * tanh(score / softcap).
    head_norms: bool = False  # Each query and key has an RMS norm.
    joint_head_norms: bool = False  # One of those norms spans all queries, and one all keys.
    value_norm: bool = False
    output_gate: bool = False  # A sigmoid gate multiplies the output.
    head_gate: bool = False  # Such a gate has one number for each head.
    sinks: bool = False  # Each head's softmax has one more, learnt score, which has no value.
    keys_as_values: bool = False  # In a layer without a window, one matrix gives keys and values.
    window: int = 0  # A sliding window of 0 means full attention.
    rope: int = 0  # The layer uses this part of the rotary table.
    kv_source: int | None = None  # If set, it computes only queries, and reads that layer's cache.
    bidirectional: bool = False  # Each row sees all that the last row of its sequence sees.
    looks_ahead: bool = False  # An image's rows see that image's later rows too.
    layer: int = 0  # `Architecture` fills this in.

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5 if self.stated_scale is None else self.stated_scale)

    @property
    def shares_kv(self) -> bool:
        return self.kv_source is not None

    @property
    def cache_layer(self) -> int:
        return self.layer if self.kv_source is None else self.kv_source

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def head_counts(self) -> list[int]:
        """The numbers of query, key and value heads in the output of the qkv projection."""
        return [self.heads, *[0 if self.shares_kv else self.kv_heads] * 2]

    @property
    def projections(self) -> str:
        """The initials of the checkpoint's matrices that are stacked to make that projection."""
        tied = self.keys_as_values and not self.window
        return "q" if self.shares_kv else "qkk" if tied else "qkv"


@dataclass(frozen=True)
class ConvSpec:
    channels: int
    taps: int
    bias: bool = False
    activation: str = "none"


@dataclass(frozen=True)
class DeltaSpec:
    """A gated delta rule. Its queries, keys and values first pass through a convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    epsilon: float
    taps: int
    bias: bool = False  # Only the convolution has it.
    gate: str = "silu"  # The activation of the gate on its output.

    @property
    def width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def attributes(self) -> dict[str, float]:
        """Its operator's attributes, which are the same on every back end."""
        sizes = ("key_heads", "value_heads", "key_size", "value_size")
        return {name: getattr(self, name) for name in sizes} | {"epsilon": float(self.epsilon)}

    @property
    def conv(self) -> ConvSpec:
        channels = 2 * self.key_heads * self.key_size + self.width
        return ConvSpec(channels, self.taps, self.bias, "silu")


@dataclass(frozen=True)
class ScanSpec(DeltaSpec):
    """Mamba-2's selective scan. It has a delta rule's state, but adds to it without correcting it.

    Mamba's C, B and x are the queries, keys and values, and its groups are the key heads.
    """


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: str = "silu"
    gated: bool = True
    bias: bool = False
    output_gate: bool = False  # Each token scales the output, as for Qwen3.5's shared expert.


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    chosen: int
    size: int
    activation: str = "silu"
    normalize: bool = True  # The chosen experts' weights add up to 1.
    norms: bool = False  # The router, the experts and the dense MLP have norms of their own.
    gated: bool = True
    bias: bool = False  # The router and all matrices have one.
    # A share is a sigmoid, not a softmax. A learnt bias adds to it, but only for the choice.
    sigmoid: bool = False
    share_epsilon: float = 0.0  # It is added to the total by which the shares are normalised.
    latent_size: int = 0  # If set, the experts work on a projection of this size.
    scale: float = 1.0  # It multiplies the output, and is folded into the weights.

    @property
    def first_matrices(self) -> tuple[str, ...]:
        """The names of the matrices that read the experts' input."""
        return ("gate", "up") if self.gated else ("up",)

    @property
    def attributes(self) -> dict[str, float]:
        """The attributes of its operator's routing, which are the same on every back end."""
        routing = {"chosen": self.chosen, "normalize": int(self.normalize)}
        return routing | ({"share_epsilon": float(self.share_epsilon)} if self.sigmoid else {})


Mixer = AttentionSpec | ConvSpec | DeltaSpec


@dataclass(frozen=True)
class LayerSpec:
    """A layer may have a dense MLP and experts. Beside experts, the MLP is a shared expert."""

    mixer: Mixer
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
