"""A decoder-only transformer over packed rows. Attention, and so the cache, is the caller's."""

from collections.abc import Callable, Container, Mapping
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


def _norm(architecture: Architecture, present: bool = True) -> nn.Module:
    kind = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}[architecture.norm] if present else nn.Identity
    norm: nn.Module = kind(architecture.hidden_size, architecture.norm_epsilon)
    return norm


class Softcap(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = float(cap)

    def forward(self, values: Tensor) -> Tensor:
        return torch.tanh(values / self.cap) * self.cap


class HeadNorms(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.counts = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        self.widths = [count * architecture.head_size for count in self.counts]
        sizes = self.widths if architecture.joint_head_norms else [architecture.head_size] * 2
        self.query = nn.RMSNorm(sizes[0], architecture.norm_epsilon)
        self.key = nn.RMSNorm(sizes[1], architecture.norm_epsilon)

    def forward(self, qkv: Tensor) -> Tensor:
        *parts, values = qkv.split_with_sizes(self.widths, dim=1)
        pairs = zip((self.query, self.key), parts, strict=True)
        normed = [
            norm(torch.unflatten(x, 1, (-1, len(norm.weight)))).flatten(1) for norm, x in pairs
        ]
        return torch.cat([*normed, values], dim=1)


class _Matrices(nn.Module):
    """One for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))


class Experts(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        count, hidden, size = (
            architecture.experts,
            architecture.hidden_size,
            architecture.expert_size,
        )
        self.architecture = architecture
        self.gate, self.up = _Matrices(count, hidden, size), _Matrices(count, hidden, size)
        self.down = _Matrices(count, size, hidden)

    def forward(self, normed: Tensor, router_logits: Tensor) -> Tensor:
        sizes, output = self.architecture, torch.zeros_like(normed)
        shares, chosen = router_logits.float().softmax(1).topk(sizes.experts_per_token)  # [T, k]
        if sizes.normalize_experts:
            shares /= shares.sum(1, keepdim=True)
        for expert in sorted({*chosen.flatten().tolist()}):
            rows, ranks = torch.where(chosen == expert)
            gate, up, down = (part.weight[expert] for part in (self.gate, self.up, self.down))
            inner = ACTIVATIONS[sizes.activation](normed[rows] @ gate.T) * (normed[rows] @ up.T)
            output[rows] += inner @ down.T * shares[rows, ranks, None].to(output.dtype)
        return output


class Layer(nn.Module):
    def __init__(self, architecture: Architecture, index: int) -> None:
        super().__init__()
        hidden, head_size = architecture.hidden_size, architecture.head_size
        qkv_heads = architecture.heads + 2 * architecture.kv_heads
        self.index = index
        self.attention_norm = _norm(architecture, architecture.pre_norms)
        self.qkv = nn.Linear(hidden, qkv_heads * head_size, architecture.qkv_bias)
        self.head_norms = HeadNorms(architecture) if architecture.head_norms else nn.Identity()
        self.out = nn.Linear(architecture.heads * head_size, hidden, architecture.out_bias)
        self.attention_post_norm = _norm(architecture, architecture.post_norms)
        self.mlp_norm = _norm(architecture, architecture.pre_norms)
        self.is_sparse = architecture.is_sparse(index)
        self.is_dense = architecture.shared_expert or not self.is_sparse
        if self.is_dense:
            widen = partial(nn.Linear, hidden, architecture.mlp_size, architecture.mlp_bias)
            self.activate = ACTIVATIONS[architecture.activation]
            self.gate = widen() if architecture.gated else None
            self.up = widen()
            self.down = nn.Linear(architecture.mlp_size, hidden, architecture.mlp_bias)
            self.mlp_post_norm = _norm(architecture, architecture.post_norms)
        if self.is_sparse:
            self.router = nn.Linear(hidden, architecture.experts, bias=False)
            self.experts = Experts(architecture)

    def forward(self, hidden: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        return self.finish(hidden, self.attend(self.attention_norm(hidden), rotary, attend))

    def attend(self, normed: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        return attend(self.index, self.head_norms(self.qkv(normed)), rotary)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """From here on, each row is on its own."""
        hidden = torch.add(hidden, self.attention_post_norm(self.out(attended)))
        normed = self.mlp_norm(hidden)
        if self.is_dense:
            hidden = hidden + self.mlp_post_norm(self.down(self._widen(normed)))
        if self.is_sparse:
            hidden = hidden + self.experts(normed, self.router(normed))
        return hidden

    def _widen(self, normed: Tensor) -> Tensor:
        if self.gate is None:
            return self.activate(self.up(normed))
        return torch.mul(self.activate(self.gate(normed)), self.up(normed))


class Decoder(nn.Module):
    rotary_table: Tensor

    def __init__(
        self, architecture: Architecture, has_head: bool = True, feature_layers: Container[int] = ()
    ) -> None:
        """Without a head it is a pipeline stage, and gives hidden states in place of logits."""
        super().__init__()
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        context = architecture.context_length
        self.architecture = architecture
        self.has_head = has_head
        self.feature_layers = feature_layers  # whose inputs it gives to draft heads
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(context, hidden) if architecture.learned_positions else None
        self.layers = nn.ModuleList(Layer(architecture, i) for i in range(architecture.layers))
        self.norm = _norm(architecture)
        self.head = None if architecture.tied_embeddings else nn.Linear(hidden, vocab_size, False)
        cap = architecture.logit_softcap
        self.softcap = Softcap(cap) if cap else nn.Identity()
        table = torch.empty(architecture.rope_count * context, architecture.rotary_width)
        self.register_buffer("rotary_table", table)

    def forward(self, inputs: Mapping[str, Tensor], attend: Attend) -> dict[str, Tensor]:
        """Inputs and outputs have the engine contract's names."""
        positions = inputs["positions"]
        if (hidden := inputs.get("hidden_in")) is None:
            hidden = self.embedding(inputs["input_ids"])  # [T, hidden]
            if self.positions is not None:
                hidden = torch.add(hidden, self.positions(positions))
        sizes = self.architecture
        rows = [
            positions + n * sizes.context_length if n else positions
            for n in range(sizes.rope_count)
        ]
        rotaries = [functional.embedding(own, self.rotary_table) for own in rows]
        features = [inputs["features_in"]] if "features_in" in inputs else []
        for index, layer in enumerate(self.layers):
            if index in self.feature_layers:
                features.append(hidden)
            hidden = layer(hidden, rotaries[sizes.rope(index)], attend)
        outputs = {"features_out": torch.cat(features, dim=1)} if features else {}
        if not self.has_head:
            return outputs | {"hidden_out": hidden}
        scored = self.norm(functional.embedding(inputs["logit_rows"], hidden))  # [R, hidden]
        return outputs | {"logits": self.logits(scored)}

    def logits(self, normed: Tensor) -> Tensor:
        logits: Tensor = self.softcap(
            functional.linear(normed, (self.head or self.embedding).weight)
        )
        return logits


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(architecture).named_parameters()}


def parameter_count(architecture: Architecture) -> int:
    return sum(shape.numel() for shape in parameter_shapes(architecture).values())
