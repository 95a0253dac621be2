"""Runs a model over one text in fp32, with one layer's weights in memory at a time."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import nn

from specc.compiler.sources.base import ReadWeight
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder
from specc.runtime.bundle.contract import decoder_contract
from specc.runtime.engines.base import Batch, Scores
from specc.runtime.engines.torch.plain import PlainEngine
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import pages_for


class LayerwiseModel:
    def __init__(self, architecture: Architecture, read_weight: ReadWeight) -> None:
        with torch.device("meta"):
            self.decoder = Decoder(architecture).requires_grad_(False)

        def load(prefix: str, module: nn.Module) -> None:
            names = [name for name in module.state_dict() if not name.startswith("layers.")]
            weights = {name: read_weight(prefix + name) for name in names}
            module.load_state_dict(weights, strict=False, assign=True)

        def unload(module: nn.Module, *_: object) -> None:
            module.to("meta")

        load("", self.decoder)
        for layer in self.decoder.layers:
            layer.register_forward_pre_hook(lambda own, _: load(f"layers.{own.index}.", own))
            layer.register_forward_hook(unload)

    def run(self, tokens: Sequence[int], scored: int) -> Scores:
        """Scores the last `scored` tokens."""
        pages = pages_for(len(tokens))
        engine = PlainEngine(
            self.decoder, decoder_contract(asdict(self.decoder.architecture)), pages
        )
        return engine.run(Batch.pack([KvSequence(PagePool(pages)).extend_chain(tokens, scored)]))
