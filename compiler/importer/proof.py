"""Holds the imported decoder's logits against the source graph's, before anything is quantised."""

from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.decoder import Decoder
from specc.runtime.cache import CachedText, pages_for
from specc.runtime.engines.contract import Batch
from specc.runtime.engines.torch.part import DecoderPart
from specc.runtime.engines.torch.plain import PlainEngine
from specc.runtime.manifest import ModelEntry
from specc.runtime.pages import PagePool

# As a share of the largest distance of a position's logits from their mean.
TOLERANCES = {"fp32": 1e-3, "bf16": 1e-3, "fp16": 3e-2}  # a bf16 graph runs in fp32
_LENGTH = 128
_PAST_WINDOW = 32
_LONGEST_WINDOW = 1024


def proof_tokens(architecture: Architecture) -> NDArray[np.int64]:
    beyond = [w + _PAST_WINDOW for w in architecture.windows if w <= _LONGEST_WINDOW]
    length = min(max([_LENGTH, *beyond]), architecture.context_length)
    return np.random.default_rng(0).integers(architecture.vocab_size, size=length)


def prove(
    architecture: Architecture,
    read_weight: Callable[[str], Tensor],
    source_logits: NDArray[np.float32],
    precision: str,
) -> float:
    """Returns the worst position's error, or raises if that is too large."""
    tokens = proof_tokens(architecture).tolist()
    if source_logits.shape != (len(tokens), architecture.vocab_size):
        raise UnsupportedModelError("it does not give the logits of every position")
    pages = pages_for(len(tokens))
    entry = ModelEntry(
        name="", architecture=asdict(architecture), types={}, graph="", weights="", tensors={}
    )
    engine = PlainEngine(
        DecoderPart(_streamed_decoder(architecture, read_weight), entry), entry, pages
    )
    scores = engine.run(Batch.pack([CachedText(PagePool(pages)).extend_chain(tokens, len(tokens))]))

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


def _streamed_decoder(architecture: Architecture, read_weight: Callable[[str], Tensor]) -> Decoder:
    """It holds one layer's weights at a time."""
    with torch.device("meta"):
        decoder = Decoder(architecture).requires_grad_(False)

    def load(prefix: str, module: nn.Module) -> None:
        names = [name for name in module.state_dict() if not name.startswith("layers.")]
        weights = {name: read_weight(prefix + name) for name in names}
        module.load_state_dict(weights, strict=False, assign=True)

    def unload(module: nn.Module, *_: object) -> None:
        module.to("meta")

    load("", decoder)
    for layer in decoder.layers:
        layer.register_forward_pre_hook(lambda module, _: load(f"layers.{module.index}.", module))
        layer.register_forward_hook(unload)
    return decoder
