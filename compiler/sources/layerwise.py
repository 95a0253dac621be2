"""Runs a model over one text in fp32, with one layer's weights in memory at a time."""

from collections.abc import Sequence
from functools import partial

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

_BY_LAYER = ("layers", "layer_inputs")


class LayerwiseModel:
    def __init__(self, architecture: Architecture, read_weight: ReadWeight) -> None:
        with torch.device("meta"):
            self.decoder = Decoder(architecture).requires_grad_(False)

        def load(prefix: str, module: nn.Module, *_: object) -> None:
            names = [name for name in module.state_dict() if not name.startswith(_BY_LAYER)]
            weights = {name: read_weight(prefix + name) for name in names}
            module.load_state_dict(weights, strict=False, assign=True)

        def unload(module: nn.Module, *_: object) -> None:
            module.to("meta")

        load("", self.decoder)
        for name in _BY_LAYER:
            for index, part in self.decoder.get_submodule(name).named_children():
                part.register_forward_pre_hook(partial(load, f"{name}.{index}."))
                part.register_forward_hook(unload)

    def run(self, tokens: Sequence[int], scored: int) -> Scores:
        """Scores the last `scored` tokens."""
        sizes, pages = self.decoder.architecture, pages_for(len(tokens))
        sequence = KvSequence(PagePool(pages, recurrent=bool(sizes.mixers)))
        engine = PlainEngine(self.decoder, decoder_contract(sizes), pages)
        return engine.run(Batch.pack([sequence.extend_chain(tokens, scored)]))
