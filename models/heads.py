"""Draft heads over packed rows: the decoder's layers, fed with the target's features."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.decoder import Attend, Decoder
from specc.models.draft_head import DraftHead


class Head(Decoder):
    no_row: Tensor  # zeros

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture)
        hidden = architecture.hidden_size
        norm = partial(nn.RMSNorm, eps=architecture.norm_epsilon)
        count = len(design.feature_layers)
        spans = {"none": [], "joint": [design.feature_width], "each": [design.feature_size] * count}
        self.design = design
        self.split: Callable[[Tensor, int], Sequence[Tensor]] = partial(torch.chunk, dim=1)
        self.feature_norms = nn.ModuleList(map(norm, spans[design.feature_norm]))
        self.projection = nn.Linear(design.feature_width, hidden, bias=False)
        self.hidden_norm = norm(hidden)
        if self.head is not None:
            self.head = nn.Linear(hidden, scored_tokens, bias=False)
        self.register_buffer("no_row", torch.empty(1, hidden))

    def _project(self, features: Tensor) -> Tensor:
        projected: Tensor = self.projection(self._normed(features))
        return projected

    def _normed(self, features: Tensor) -> Tensor:
        features = features.to(self.no_row.dtype)
        if len(norms := self.feature_norms) == 1:
            features = norms[0](features)
        elif norms:
            parts = self.split(features, len(norms))
            features = torch.cat([norm(x) for norm, x in zip(norms, parts, strict=True)], dim=1)
        return features

    def _spread(self, some: Tensor, ids: Tensor) -> Tensor:
        """Gives each of the call's rows one of these, counted from 1, or zeros."""
        return functional.embedding(ids, torch.cat([self.no_row, some]))

    def _before(self, features: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """A row has either features or its parent's output, and zeros for the other."""
        own = self._spread(features, inputs["feature_ids"])
        return own + inputs["parent_hidden"].to(own.dtype)


class Eagle3(Head):
    """A row pairs a token with the features before it, or in a tree with its parent's output."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        qkv = self.layers[0].qkv
        self.layers[0].qkv = nn.Linear(2 * qkv.in_features, qkv.out_features, architecture.qkv_bias)

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        rotary = functional.embedding(inputs["positions"], self.rotary_table)
        hidden = self._before(self._project(inputs["features_in"]), inputs)
        for layer in self.layers:
            if layer.index == 0:
                own = self.hidden_norm(hidden)
                token = layer.attention_norm(self.embedding(inputs["input_ids"]))
                normed = torch.cat([token, own], dim=1)
                hidden = own if self.design.norm_before_residual else hidden
            else:
                normed = layer.attention_norm(hidden)
            attended = layer.attend(normed, rotary, attend)
            if layer is self.layers[-1]:  # the other rows are only there for the cache
                hidden = functional.embedding(inputs["logit_rows"], hidden)
                attended = functional.embedding(inputs["logit_rows"], attended)
            hidden = layer.finish(hidden, attended)
        normed = self.norm(hidden)
        output = normed if self.design.norm_output else hidden
        return {"logits": self.logits(normed), "features_out": output}


class Mtp(Head):
    """Qwen3.5's multi-token prediction. Its rows are like EAGLE-3's, on the target's output."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        hidden = architecture.hidden_size
        self.token_norm = nn.RMSNorm(hidden, architecture.norm_epsilon)
        self.projection = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        (rotary,), (layer,) = self.rotaries(inputs["positions"]), self.layers
        token = self.token_norm(self.embedding(inputs["input_ids"]))
        before = self._before(self._normed(inputs["features_in"]), inputs)
        hidden = self.projection(torch.cat([token, self.hidden_norm(before)], dim=1))
        attended = layer.attend(layer.attention_norm(hidden), rotary, attend)
        scored = partial(functional.embedding, inputs["logit_rows"])
        normed = self.norm(layer.finish(scored(hidden), scored(attended)))
        return {"logits": self.logits(normed), "features_out": normed}


class Assistant(Head):
    """Gemma 4's. It is narrower than the target, whose embedding and KV cache it reads."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        hidden, wide = architecture.hidden_size, design.feature_size
        del self.hidden_norm
        self.embedding = nn.Embedding(architecture.vocab_size, wide)
        self.projection = nn.Linear(2 * wide, hidden, bias=False)
        self.widening = nn.Linear(hidden, wide, bias=False)
        self.no_row = torch.empty(1, wide)

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        rotaries = self.rotaries(inputs["positions"])
        before = self._before(self._normed(inputs["features_in"]), inputs)
        hidden = self.projection(torch.cat([self.embedding(inputs["input_ids"]), before], dim=1))
        for layer in self.layers:
            hidden = layer(hidden, rotaries[self.architecture.rope(layer.index)], attend, inputs)
        normed = self.norm(functional.embedding(inputs["logit_rows"], hidden))
        return {"logits": self.logits(normed), "features_out": self.widening(normed)}


class BlockHead(Head):
    """DFlash and DSpark. The scored rows are the block. The others only give each layer keys and
    values, which come straight from their features."""

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        rotary = functional.embedding(inputs["positions"], self.rotary_table)
        projected = self.hidden_norm(self._project(inputs["features_in"]))
        context = self._spread(projected, inputs["feature_ids"])
        block = partial(functional.embedding, inputs["logit_rows"])
        hidden = block(self.embedding(inputs["input_ids"]))
        for layer in self.layers:
            normed = context + self._spread(layer.attention_norm(hidden), inputs["scored_ids"])
            hidden = layer.finish(hidden, block(layer.attend(normed, rotary, attend)))
        return {"logits": self.logits(self.norm(hidden))}


def make_head(architecture: Architecture, design: DraftHead, scored_tokens: int = 0) -> Head:
    """By default it scores the whole vocabulary."""
    kind = {"eagle3": Eagle3, "mtp": Mtp, "assistant": Assistant, "block": BlockHead}[design.kind]
    return kind(architecture, design, scored_tokens or architecture.vocab_size)
