"""The sizes and constants that define a decoder, whichever family it came from."""

from dataclasses import dataclass, fields

MAX_HEAD_SIZE = 512


class UnsupportedModelError(ValueError):
    """A config is malformed, or asks for something that the decoder does not implement."""


@dataclass(frozen=True)
class Architecture:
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
    rope_theta: float
    tied_embeddings: bool

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float) and not (type(value) in (int, field.type) and value > 0):
                raise UnsupportedModelError(f"{field.name} must be positive, not {value!r}")
        if self.heads % self.kv_heads:
            raise UnsupportedModelError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key-value heads evenly"
            )
        if self.head_size % 16 or self.head_size > MAX_HEAD_SIZE:
            raise UnsupportedModelError(
                f"head size {self.head_size} is not a multiple of 16 up to {MAX_HEAD_SIZE}"
            )
