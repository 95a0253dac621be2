"""Compares the imported decoder's logits with the graph's own, before anything is quantised."""

import numpy as np
from numpy.typing import NDArray

from specc.compiler.sources.base import ReadWeight
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.models.architecture import Architecture, UnsupportedModelError
from specc.runtime.limits import MAX_PROOF_WINDOW

# Each is a share of the largest distance of a position's logits from their mean.
TOLERANCES = {"fp32": 1e-3, "bf16": 1e-3, "fp16": 3e-2}  # A bf16 graph runs in fp32.
_LENGTH = 128
_PAST_WINDOW = 32


def proof_tokens(architecture: Architecture) -> NDArray[np.int64]:
    beyond = [w + _PAST_WINDOW for w in architecture.windows if w <= MAX_PROOF_WINDOW]
    length = min(max([_LENGTH, *beyond]), architecture.context_length)
    return np.random.default_rng(0).integers(architecture.vocab_size, size=length)


def prove(
    architecture: Architecture,
    read_weight: ReadWeight,
    source_logits: NDArray[np.float32],
    precision: str,
) -> float:
    """Returns the worst position's error, or raises if that is too large."""
    tokens = proof_tokens(architecture).tolist()
    if source_logits.shape != (len(tokens), architecture.vocab_size):
        raise UnsupportedModelError("it does not give the logits of every position")
    scores = LayerwiseModel(architecture, read_weight).run(tokens, scored=len(tokens))

    errors = []
    for position, expected in enumerate(source_logits.astype(np.float32)):
        spread = np.abs(expected - expected.mean()).max()
        errors.append(np.abs(scores.row(position) - expected).max() / spread)
        if not errors[-1] <= TOLERANCES[precision]:
            raise UnsupportedModelError(
                f"as specc reads it, its logits at position {position} are off by "
                f"{errors[-1]:.2%}, and only {TOLERANCES[precision]:.1%} can be rounding"
            )
    return float(max(errors))
