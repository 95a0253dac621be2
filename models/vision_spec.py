"""Describes how a model sees: what becomes of a picture before and after the encoder's layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A picture is resized and cut into *tiles*. The encoder reads one tile's patches at a time."""

    family: Literal["idefics3", "qwen3_5", "gemma3", "gemma4"]
    # The picture's size. A family reads only the fields that it needs.
    tile_size: int = 0
    longest_edge: int = 0  # Idefics3 scales a picture to this, and then cuts it.
    splits: bool = False
    least_pixels: int = 0
    most_pixels: int = 0
    resample: int  # This is Pillow's number for the filter.
    mean: Sequence[float]
    std: Sequence[float]
    # The encoder
    patch_size: int
    merge: int  # A square of patches with this side makes one token.
    connector: Literal["linear", "mlp", "pool"]
    output_size: int
    last_norm: bool = True
    clipped: bool = False  # Each matrix of a layer has bounds on its inputs and its outputs.
    # The prompt. The chat template writes `marker` for a picture.
    marker: str
    token: str  # It holds the place of one of the encoder's rows.
    token_id: int
    opener: str = ""
    closer: str = ""

    @property
    def patch_width(self) -> int:
        return 3 * self.patch_size**2

    @property
    def merged(self) -> int:
        return self.merge**2
