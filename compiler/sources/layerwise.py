"""Runs a model over a few texts, with one layer's weights in memory at a time."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from specc.compiler.sources.base import ReadWeight
from specc.models.architecture import Architecture
from specc.models.decoder import Decoder
from specc.models.operators import Operators, value_of
from specc.runtime.bundle.contract import decoder_contract
from specc.runtime.engines.base import Batch
from specc.runtime.engines.scores import Scores
from specc.runtime.engines.torch.plain import PlainEngine, TensorScores
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.sequence import KvSequence
from specc.runtime.options import pages_for


def batch_of(architecture: Architecture, tokens: Sequence[int], scored: int) -> Batch:
    """Returns the batch that runs a whole text in one call, on just enough pages."""
    pool = PagePool(pages_for(len(tokens)), recurrent=architecture.recurrent)
    return Batch.pack([KvSequence(pool).extend_chain(tokens, scored)])


class LayerwiseModel:
    def __init__(
        self,
        architecture: Architecture,
        read_weight: ReadWeight,
        types: Mapping[str, str] | None = None,
    ) -> None:
        """`types` are those of the activations and the KV cache, by default fp32."""
        with torch.device("meta"):
            self.decoder = Decoder(architecture).requires_grad_(False)
        self.layers = self.decoder.layers
        self.text_index = 0  # It tells a hook which text a layer is running.
        self._read_weight = read_weight
        self._contract = decoder_contract(architecture, types)
        _load(read_weight, "", self.decoder)
        for index, part in enumerate(self.decoder.layer_inputs):
            part.register_forward_pre_hook(partial(_load, read_weight, f"layer_inputs.{index}."))
            part.register_forward_hook(_unload)

    def run(self, tokens: Sequence[int], scored: int) -> Scores:
        """Scores the last `scored` tokens."""
        logits = self.logits(self.hidden_states([tokens])[0][len(tokens) - scored :])
        return TensorScores(logits, logits[:0])

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(Operators(), self.head_input(hidden)).float()

    def head_input(self, hidden: Tensor) -> Tensor:
        return value_of(self.decoder.head_input(Operators(), hidden))

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> list[Tensor]:
        """Returns the last layer's output for each text. Each layer is read once for all texts.

        The texts share no matmul, so that one cannot change how another is rounded.
        """
        passes = [*map(self._operators, texts)]
        embedded = [self.decoder.embed(ops.tensors, ops) for ops in passes]
        states = [hidden for hidden, _, _ in embedded]
        for index, layer in enumerate(self.layers):
            _load(self._read_weight, f"layers.{index}.", layer)
            for text, (_, rotaries, layer_inputs) in enumerate(embedded):
                self.text_index = text
                states[text] = layer(states[text], passes[text], rotaries, layer_inputs[index])
            _unload(layer)
        return states

    def _operators(self, tokens: Sequence[int]) -> Operators:
        engine = PlainEngine(self.decoder, self._contract, pages_for(len(tokens)))
        return engine.prepare(batch_of(self.decoder.architecture, tokens, scored=0))


def _load(read_weight: ReadWeight, prefix: str, module: nn.Module, *_: object) -> None:
    names = [n for n in module.state_dict() if not n.startswith(("layers.", "layer_inputs."))]
    weights = {name: read_weight(prefix + name) for name in names}
    module.load_state_dict(weights, strict=False, assign=True)


def _unload(module: nn.Module, *_: object) -> None:
    module.to("meta")
