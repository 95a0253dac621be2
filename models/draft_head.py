"""Describes how a draft head connects to its target. An `Architecture` describes its layers."""

from dataclasses import dataclass
from typing import Literal

from specc.models.architecture import UnsupportedModelError


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """A drafter that reads *features*: the hidden states that enter some of the target's layers."""

    kind: Literal["eagle3", "mtp", "assistant", "block"]
    feature_layers: tuple[int, ...]  # They are in the head's order. The last norm counts as one.
    feature_size: int  # This is the width of one layer's features.
    feature_norm: Literal["none", "joint", "each"] = "none"
    # These are for EAGLE-3.
    norm_before_residual: bool = False
    norm_output: bool = False  # A child gets its parent's hidden state after the last norm.
    # These are for block drafters.
    block_size: int = 1  # A block's rows are the root's token, and then mask tokens.
    mask_token: int = 0
    predicts_next: bool = True  # Otherwise a row predicts its own position, and the root's is idle.
    causal: bool = False  # A row sees only the rows before it, except in a bidirectional layer.
    markov_rank: int = 0  # DSpark adds a bias of this rank, which depends on the token before.
    # DFlash 2 has such a bias too. Each row gates it, and it only ranks this many best tokens.
    selector_top_k: int = 0
    conv_taps: int = 0  # Its blocks have convolutions over the block's rows before and after them.
    conv_groups: int = 0  # A row changes each tap by one number for each group of channels.

    def __post_init__(self) -> None:
        object.__setattr__(self, "feature_layers", tuple(self.feature_layers))  # JSON gives a list.
        numbers = (*self.feature_layers, self.block_size, self.mask_token, self.markov_rank)
        numbers += (self.selector_top_k, self.conv_taps, self.conv_groups)
        if not (self.feature_layers and all(type(n) is int and n >= 0 for n in numbers)):
            raise UnsupportedModelError(
                "its layer ids, block_size, mask_token_id and other sizes must be whole numbers"
            )

    @property
    def follows_target(self) -> bool:
        """Whether the head reads the target's last hidden state, as the output head does."""
        return self.kind in ("mtp", "assistant")

    @property
    def feature_width(self) -> int:
        return len(self.feature_layers) * self.feature_size

    def output_width(self, hidden_size: int) -> int:
        """Returns the width of what a node gives its children. An assistant's is the target's."""
        return self.feature_size if self.kind == "assistant" else hidden_size

    @property
    def levels(self) -> int:
        """The number of tree levels that one pass proposes."""
        return self.block_size if self.predicts_next else self.block_size - 1
