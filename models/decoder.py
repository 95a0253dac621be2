"""A decoder-only transformer over packed rows. Attention, and so the cache, is the caller's."""

from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
        """qkv [T, (H + 2 H_kv) D] and rotary [T, D] -> [T, H D], for H heads of size D."""


def rotary_table(architecture: Architecture) -> Tensor:
    """Each position's cosines, then its sines: [context_length, head_size].

    A table, because a vectorised cosine may round a row differently by its place in the call.
    """
    exponents = torch.arange(0, architecture.head_size, 2) / architecture.head_size
    frequencies = 1.0 / architecture.rope_theta**exponents
    angles = torch.outer(torch.arange(architecture.context_length).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, head_size = architecture.hidden_size, architecture.head_size
        qkv_heads = architecture.heads + 2 * architecture.kv_heads
        self.index = index
        self.attention_norm = nn.RMSNorm(hidden, architecture.norm_epsilon)
        self.qkv = nn.Linear(hidden, qkv_heads * head_size, bias=False)
        self.out = nn.Linear(architecture.heads * head_size, hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(hidden, architecture.norm_epsilon)
        self.gate = nn.Linear(hidden, architecture.mlp_size, bias=False)
        self.up = nn.Linear(hidden, architecture.mlp_size, bias=False)
        self.down = nn.Linear(architecture.mlp_size, hidden, bias=False)

    def forward(self, hidden: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden))
        hidden = hidden + self.out(attend(self.index, qkv, rotary))
        normed = self.mlp_norm(hidden)
        return torch.add(hidden, self.down(functional.silu(self.gate(normed)) * self.up(normed)))


class Decoder(nn.Module):
    rotary_table: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.layers = nn.ModuleList(Layer(architecture, i) for i in range(architecture.layers))
        self.norm = nn.RMSNorm(hidden, architecture.norm_epsilon)
        self.head = None if architecture.tied_embeddings else nn.Linear(hidden, vocab_size, False)
        self.register_buffer("rotary_table", rotary_table(architecture))

    def forward(
        self, input_ids: Tensor, positions: Tensor, logit_rows: Tensor, attend: Attend
    ) -> Tensor:
        """input_ids [T], positions [T], logit_rows [R] -> logits [R, vocab_size]."""
        hidden = self.embedding(input_ids)
        rotary = functional.embedding(positions, self.rotary_table)
        for layer in self.layers:
            hidden = layer(hidden, rotary, attend)
        head = self.embedding if self.head is None else self.head
        return functional.linear(self.norm(functional.embedding(logit_rows, hidden)), head.weight)


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(architecture).named_parameters()}
