"""Draft heads over packed rows: the decoder's layers, fed with the target's features."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.decoder import Decoder, Layer
from specc.models.draft_head import DraftHead
from specc.models.operators import Normed, Operators, Rows
from specc.models.recurrent import Tensors

_Step = Callable[[Tensor], Tensor]


class Head(Decoder):
    no_row: Tensor  # This is a row of zeros.

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture)
        hidden = architecture.hidden_size
        norm = partial(nn.RMSNorm, eps=architecture.norm_epsilon)
        count = len(design.feature_layers)
        spans = {"none": [], "joint": [design.feature_width], "each": [design.feature_size] * count}
        self.design = design
        self.feature_norms = nn.ModuleList(map(norm, spans[design.feature_norm]))
        self.projection = nn.Linear(design.feature_width, hidden, bias=False)
        self.hidden_norm = norm(hidden)
        if self.head is not None:
            self.head = nn.Linear(hidden, scored_tokens, bias=False)
        self.register_buffer("no_row", torch.empty(1, design.output_width(hidden)))

    def _features(self, inputs: Tensors, ops: Operators) -> Tensor:
        """Returns the target's features, after their norms."""
        features, norms = inputs["features_in"].to(self.no_row.dtype), self.feature_norms
        if len(norms) <= 1:
            return ops.norm(features, norms[0] if norms else None)
        return torch.cat([*map(ops.norm, ops.split(features, len(norms)), norms)], dim=1)

    def _spread(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Gathers `rows` by ids that count from 1. An id of 0 gets zeros."""
        return functional.embedding(ids, torch.cat([self.no_row, rows]))

    def _before(self, features: Tensor, inputs: Tensors) -> Tensor:
        """Returns each row's features, or its parent's output. The one that it lacks is zero."""
        own = self._spread(features, inputs["feature_ids"])
        return own + inputs["parent_hidden"].to(own.dtype)


class Eagle3(Head):
    """A row pairs a token with the features before it, or in a tree with its parent's output."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        qkv, bias = self.layers[0].qkv, architecture.attention.qkv_bias
        self.layers[0].qkv = nn.Linear(2 * qkv.in_features, qkv.out_features, bias)

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        rotaries = self.rotaries(inputs["positions"])
        hidden = self._before(ops.linear(self._features(inputs, ops), self.projection), inputs)
        scored = partial(functional.embedding, inputs["logit_rows"])
        for layer in self.layers:
            rows: Rows = Normed(hidden, layer.attention_norm)
            if layer is self.layers[0]:
                own = ops.norm(hidden, self.hidden_norm)
                token = ops.embedding(inputs["input_ids"], self.embedding)
                rows = torch.cat([ops.norm(token, layer.attention_norm), own], dim=1)
                hidden = own if self.design.norm_before_residual else hidden
            mixed = layer.mix(ops, rows, rotaries)
            if layer is self.layers[-1]:  # The other rows were only there to fill the cache.
                hidden, mixed = scored(hidden), scored(mixed)
            hidden = layer.finish(ops, hidden, mixed)
        normed = ops.norm(hidden, self.norm)
        output = normed if self.design.norm_output else hidden
        return {"logits": self.logits(ops, normed), "features_out": output}


class Mtp(Head):
    """Qwen3.5's multi-token prediction head. It is like EAGLE-3, but reads the target's output."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        hidden = architecture.hidden_size
        self.token_norm = nn.RMSNorm(hidden, architecture.norm_epsilon)
        self.projection = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        rotaries, (layer,) = self.rotaries(inputs["positions"]), self.layers
        token = ops.norm(ops.embedding(inputs["input_ids"], self.embedding), self.token_norm)
        before = ops.norm(self._before(self._features(inputs, ops), inputs), self.hidden_norm)
        hidden = ops.linear(torch.cat([token, before], dim=1), self.projection)
        mixed = layer.mix(ops, Normed(hidden, layer.attention_norm), rotaries)
        scored = partial(functional.embedding, inputs["logit_rows"])
        normed = ops.norm(layer.finish(ops, scored(hidden), scored(mixed)), self.norm)
        return {"logits": self.logits(ops, normed), "features_out": normed}


class Assistant(Head):
    """Gemma 4's head. It is narrower than the target, whose embedding and KV cache it reads."""

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        hidden, wide = architecture.hidden_size, design.feature_size
        del self.hidden_norm
        self.embedding = nn.Embedding(architecture.vocab_size, wide)
        self.projection = nn.Linear(2 * wide, hidden, bias=False)
        self.widening = nn.Linear(hidden, wide, bias=False)

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        rotaries = self.rotaries(inputs["positions"])
        before = self._before(self._features(inputs, ops), inputs)
        token = ops.embedding(inputs["input_ids"], self.embedding)
        hidden = ops.linear(torch.cat([token, before], dim=1), self.projection)
        for layer in self.layers:
            hidden = layer(hidden, ops, rotaries)
        rows = Normed(functional.embedding(inputs["logit_rows"], hidden), self.norm)
        return {"logits": self.logits(ops, rows), "features_out": ops.linear(rows, self.widening)}


class _BlockConv(nn.Module):
    """DFlash 2's causal convolutions around attention or an MLP. Each row changes their taps."""

    def __init__(self, hidden_size: int, design: DraftHead) -> None:
        super().__init__()
        self.taps = design.conv_taps
        self.bases = nn.ParameterList(torch.empty(hidden_size) for _ in range(2 * self.taps))
        self.changes = nn.Linear(hidden_size, 2 * self.taps * design.conv_groups, bias=False)

    def around(self, ops: Operators, rows: Tensor, block: _Step, shift: _Step) -> Tensor:
        """`shift` gives each row the one before it."""
        changes = ops.split(ops.linear(rows, self.changes), len(self.bases))

        def convolved(rows: Tensor, first: int) -> Tensor:
            terms: list[Tensor] = []
            for tap in range(first, first + self.taps):
                rows = shift(rows) if terms else rows
                terms += rows * self.bases[tap], ops.scale_parts(rows, changes[tap])
            return reduce(torch.add, terms)

        return convolved(block(convolved(rows, 0)), self.taps)


class BlockHead(Head):
    """DFlash and DSpark, which draft a block of tokens in one pass.

    The scored rows are that block. The others only give each layer keys and values, which come
    straight from their features.
    """

    def __init__(self, architecture: Architecture, design: DraftHead, scored_tokens: int) -> None:
        super().__init__(architecture, design, scored_tokens)
        hidden = architecture.hidden_size
        for layer in self.layers if design.conv_taps else ():
            layer.convs = nn.ModuleList(_BlockConv(hidden, design) for _ in range(2))
        rank = design.markov_rank
        self.selector = nn.Linear(hidden, rank, bias=False) if design.selector_top_k else None

    def forward(self, inputs: Tensors, ops: Operators) -> dict[str, Tensor]:
        rotaries = self.rotaries(inputs["positions"])
        projected = ops.linear(self._features(inputs, ops), self.projection)
        context = self._spread(ops.norm(projected, self.hidden_norm), inputs["feature_ids"])
        block = partial(functional.embedding, inputs["logit_rows"])
        hidden = block(ops.embedding(inputs["input_ids"], self.embedding))

        def mixed(layer: Layer, rows: Tensor) -> Tensor:
            own = self._spread(rows, inputs["scored_ids"])
            return block(layer.mix(ops, context + own, rotaries))

        for layer in self.layers:
            if self.design.conv_taps:
                hidden = self._convolved(ops, layer, hidden, partial(mixed, layer), inputs)
            else:
                rows = ops.norm(hidden, layer.attention_norm)
                hidden = layer.finish(ops, hidden, mixed(layer, rows))
        normed = Normed(hidden, self.norm)
        gates = {"features_out": ops.linear(normed, self.selector)} if self.selector else {}
        return {"logits": self.logits(ops, normed), **gates}

    def _convolved(
        self, ops: Operators, layer: Layer, hidden: Tensor, mix: _Step, inputs: Tensors
    ) -> Tensor:
        """Runs one of DFlash 2's layers."""
        shift = partial(self._spread, ids=inputs["previous_ids"])
        blocks: list[_Step] = [lambda rows: ops.linear(mix(rows), layer.out)]
        blocks.append(partial(layer.feed_forward, ops))
        norms, convs = (layer.attention_norm, layer.mlp_norm), layer.get_submodule("convs")
        for norm, conv, block in zip(norms, convs.children(), blocks, strict=True):
            assert isinstance(conv, _BlockConv)
            hidden = hidden + conv.around(ops, ops.norm(hidden, norm), block, shift)
        return hidden


def make_head(architecture: Architecture, design: DraftHead, scored_tokens: int = 0) -> Head:
    """Builds the head of a design. By default it scores the whole vocabulary."""
    kind = {"eagle3": Eagle3, "mtp": Mtp, "assistant": Assistant, "block": BlockHead}[design.kind]
    return kind(architecture, design, scored_tokens or architecture.vocab_size)
