"""A decoder-only transformer over packed rows. Attention, and so the cache, is the caller's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}

# How tensor parallelism divides a layer's products.
SHARDED_BY_OUTPUTS, SHARDED_BY_INPUTS = ("qkv", "gate", "up"), ("out", "down")


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
        """qkv [T, (H + 2 H_kv) D] and rotary [T, R] -> [T, H D], for H heads of size D."""


def _norm(architecture: Architecture) -> nn.Module:
    kind = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}[architecture.norm]
    norm: nn.Module = kind(architecture.hidden_size, architecture.norm_epsilon)
    return norm


class HeadNorms(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.counts = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        self.size = architecture.head_size
        self.query = nn.RMSNorm(self.size, architecture.norm_epsilon)
        self.key = nn.RMSNorm(self.size, architecture.norm_epsilon)

    def forward(self, qkv: Tensor) -> Tensor:
        heads = qkv.view(-1, sum(self.counts), self.size)
        queries, keys, values = heads.split_with_sizes(self.counts, dim=1)
        return torch.cat([self.query(queries), self.key(keys), values], 1).view(-1, qkv.shape[1])


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, head_size = architecture.hidden_size, architecture.head_size
        qkv_heads = architecture.heads + 2 * architecture.kv_heads
        widen = partial(nn.Linear, hidden, architecture.mlp_size, architecture.mlp_bias)
        self.index = index
        self.attention_norm = _norm(architecture)
        self.qkv = nn.Linear(hidden, qkv_heads * head_size, architecture.qkv_bias)
        self.head_norms = HeadNorms(architecture) if architecture.head_norms else nn.Identity()
        self.out = nn.Linear(architecture.heads * head_size, hidden, architecture.out_bias)
        self.mlp_norm = _norm(architecture)
        self.activate = ACTIVATIONS[architecture.activation]
        self.gate = widen() if architecture.gated else None
        self.up = widen()
        self.down = nn.Linear(architecture.mlp_size, hidden, architecture.mlp_bias)

    def forward(self, hidden: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        qkv = self.head_norms(self.qkv(self.attention_norm(hidden)))
        hidden = hidden + self.out(attend(self.index, qkv, rotary))
        normed = self.mlp_norm(hidden)
        if self.gate is None:
            return torch.add(hidden, self.down(self.activate(self.up(normed))))
        return torch.add(hidden, self.down(self.activate(self.gate(normed)) * self.up(normed)))


class Decoder(nn.Module):
    rotary_table: Tensor

    def __init__(self, architecture: Architecture, has_head: bool = True) -> None:
        """Without a head it is a pipeline stage, and gives hidden states in place of logits."""
        super().__init__()
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        context = architecture.context_length
        self.architecture = architecture
        self.has_head = has_head
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(context, hidden) if architecture.learned_positions else None
        self.layers = nn.ModuleList(Layer(architecture, i) for i in range(architecture.layers))
        self.norm = _norm(architecture)
        self.head = None if architecture.tied_embeddings else nn.Linear(hidden, vocab_size, False)
        self.register_buffer("rotary_table", torch.empty(context, architecture.rotary_width))

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        """Inputs and outputs have the engine contract's names."""
        positions = inputs["positions"]
        if (hidden := inputs.get("hidden_in")) is None:
            hidden = self.embedding(inputs["input_ids"])  # [T, hidden]
            if self.positions is not None:
                hidden = torch.add(hidden, self.positions(positions))
        rotary = functional.embedding(positions, self.rotary_table)
        for layer in self.layers:
            hidden = layer(hidden, rotary, attend)
        if not self.has_head:
            return {"hidden_out": hidden}
        scored = self.norm(functional.embedding(inputs["logit_rows"], hidden))  # [R, hidden]
        return {"logits": functional.linear(scored, (self.head or self.embedding).weight)}


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(architecture).named_parameters()}


def parameter_count(architecture: Architecture) -> int:
    return sum(shape.numel() for shape in parameter_shapes(architecture).values())
