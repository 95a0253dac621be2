"""What a draft head has besides the sizes of its layers."""

from dataclasses import dataclass
from typing import Literal

from specc.models.architecture import UnsupportedModelError


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """A drafter that reads *features*: the hidden states that enter some of the target's layers."""

    kind: Literal["eagle3", "mtp", "assistant", "block"]
    feature_layers: tuple[int, ...]  # in the head's order. One past the last is the last norm
    feature_size: int  # of each
    feature_norm: Literal["none", "joint", "each"] = "none"
    # EAGLE-3
    norm_before_residual: bool = False
    norm_output: bool = False  # whether a child gets its parent's hidden state after the last norm
    # Block drafters
    block_size: int = 1  # rows: the root's token, and then masks
    mask_token: int = 0
    predicts_next: bool = True  # or else a row predicts its own position, and the root's is idle
    causal: bool = False  # within the block
    markov_rank: int = 0  # of DSpark's bias from the token before

    def __post_init__(self) -> None:
        object.__setattr__(self, "feature_layers", tuple(self.feature_layers))  # JSON gives a list
        numbers = (*self.feature_layers, self.block_size, self.mask_token, self.markov_rank)
        if not (self.feature_layers and all(type(n) is int and n >= 0 for n in numbers)):
            raise UnsupportedModelError(
                "its layer ids, block_size, mask_token_id and markov_rank must be whole numbers"
            )

    @property
    def follows_target(self) -> bool:
        """Whether it reads the target's output, as the target's own head does."""
        return self.kind in ("mtp", "assistant")

    @property
    def feature_width(self) -> int:
        return len(self.feature_layers) * self.feature_size

    @property
    def levels(self) -> int:
        """Of a tree, that one pass proposes."""
        return self.block_size if self.predicts_next else self.block_size - 1
