"""The sizes and choices that define a decoder, whichever family or file it came from."""

from dataclasses import dataclass, fields
from typing import Literal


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
    norm: Literal["rms", "layer"] = "rms"
    head_norms: bool = False  # on each query and key
    activation: str = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", tuple(self.windows))  # JSON gives a list
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float) and not (type(value) in (int, field.type) and value > 0):
                raise UnsupportedModelError(f"{field.name} must be positive, not {value!r}")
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
