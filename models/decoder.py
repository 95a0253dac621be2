"""A decoder-only transformer over packed rows. Attention, and so the cache, is the caller's."""

from collections.abc import Callable, Container
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.recurrent import GatedConv, GatedDeltaNet, Tensors

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}

# How tensor parallelism divides a layer's products.
SHARDED_BY_OUTPUTS, SHARDED_BY_INPUTS = ("qkv", "gate", "up"), ("out", "down")
# A layer's tiny products that decide much: which experts run, or how long a state remembers.
UNROUNDED = ("router", "mlp_gate", "recurrent.gates")

_RECURRENT: dict[str, type[GatedDeltaNet | GatedConv]] = {"delta": GatedDeltaNet, "conv": GatedConv}


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
        """qkv [T, (H + 2 H_kv) D] and rotary [T, R] -> [T, H D], for H heads of size D.

        A layer that reads another's cache gives only its queries.
        """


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
    def __init__(self, architecture: Architecture, queries_only: bool) -> None:
        super().__init__()
        kv_heads = 0 if queries_only else architecture.kv_heads
        self.counts = [architecture.heads, kv_heads, kv_heads]
        self.widths = [count * architecture.head_size for count in self.counts]
        sizes = self.widths if architecture.joint_head_norms else [architecture.head_size] * 3
        norm = partial(nn.RMSNorm, eps=architecture.norm_epsilon)
        self.query = norm(sizes[0])
        self.key = norm(sizes[1]) if kv_heads else None
        self.value = norm(sizes[2]) if kv_heads and architecture.value_norm else None

    def forward(self, qkv: Tensor) -> Tensor:
        parts = qkv.split_with_sizes(self.widths, dim=1)
        normed = [
            norm(torch.unflatten(x, 1, (-1, len(norm.weight)))).flatten(1) if norm else x
            for norm, x in zip((self.query, self.key, self.value), parts, strict=True)
        ]
        return torch.cat(normed, dim=1)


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
        self.sizes = sizes = architecture.of_layer(index)
        self.index, hidden = index, sizes.hidden_size
        self.attention_norm = _norm(sizes, sizes.pre_norms)
        mixer = _RECURRENT.get(sizes.mixer(index))
        self.recurrent = mixer(sizes, index) if mixer else None
        if self.recurrent:
            self.out = nn.Linear(self.recurrent.width, hidden, sizes.conv_bias)
        else:
            self._add_attention(sizes.shares_kv(index))
        self.attention_post_norm = _norm(sizes, sizes.post_norms)
        self._add_mlp()
        if size := sizes.layer_input_size:
            self.input_gate = nn.Linear(hidden, size, bias=False)
            self.input_out = nn.Linear(size, hidden, bias=False)
            self.input_post_norm = _norm(sizes)
        self.scale = nn.Parameter(torch.empty(1)) if sizes.layer_scales else None

    def _add_attention(self, queries_only: bool) -> None:
        sizes, width = self.sizes, self.sizes.heads * self.sizes.head_size
        project = partial(nn.Linear, sizes.hidden_size, bias=sizes.qkv_bias)
        self.qkv = project(width + (0 if queries_only else 2 * sizes.kv_heads * sizes.head_size))
        self.head_norms = HeadNorms(sizes, queries_only) if sizes.head_norms else nn.Identity()
        self.output_gate = project(width) if sizes.output_gate else None
        self.out = nn.Linear(width, sizes.hidden_size, sizes.out_bias)

    def _add_mlp(self) -> None:
        sizes, hidden = self.sizes, self.sizes.hidden_size
        self.activate = ACTIVATIONS[sizes.activation]
        self.mlp_norm = _norm(sizes, sizes.pre_norms)
        self.is_sparse = sizes.is_sparse(self.index)
        self.is_dense = sizes.shared_expert or not self.is_sparse
        if self.is_dense:
            widen = partial(nn.Linear, hidden, sizes.mlp_size, sizes.mlp_bias)
            self.gate = widen() if sizes.gated else None
            self.up = widen()
            self.mlp_gate = nn.Linear(hidden, 1, bias=False) if sizes.shared_expert_gate else None
            self.down = nn.Linear(sizes.mlp_size, hidden, sizes.mlp_bias)
            self.mlp_post_norm = _norm(sizes, sizes.post_norms)
        if self.is_sparse:
            self.router = nn.Linear(hidden, sizes.experts, bias=False)
            self.experts = Experts(sizes)
        if sizes.expert_norms:
            self.router_norm, self.experts_norm = _norm(sizes), _norm(sizes)
            self.dense_post_norm, self.experts_post_norm = _norm(sizes), _norm(sizes)

    def forward(
        self,
        hidden: Tensor,
        rotary: Tensor,
        attend: Attend,
        tensors: Tensors,
        layer_input: Tensor | None = None,
    ) -> Tensor:
        normed = self.attention_norm(hidden)
        if self.recurrent:
            return self.finish(hidden, self.recurrent(normed, tensors))
        return self.finish(hidden, self.attend(normed, rotary, attend), layer_input)

    def attend(self, normed: Tensor, rotary: Tensor, attend: Attend) -> Tensor:
        attended = attend(self.index, self.head_norms(self.qkv(normed)), rotary)
        return attended * self.output_gate(normed).sigmoid() if self.output_gate else attended

    def finish(self, hidden: Tensor, mixed: Tensor, layer_input: Tensor | None = None) -> Tensor:
        """From here on, each row is on its own."""
        hidden = self._with_mlp(hidden + self.attention_post_norm(self.out(mixed)))
        if layer_input is not None:
            gated = self.activate(self.input_gate(hidden)) * layer_input
            hidden = hidden + self.input_post_norm(self.input_out(gated))
        return hidden if self.scale is None else hidden * self.scale

    def _with_mlp(self, hidden: Tensor) -> Tensor:
        normed = self.mlp_norm(hidden)
        if self.sizes.expert_norms:
            dense = self.dense_post_norm(self.down(self._widen(normed)))
            routed = self.experts(self.experts_norm(hidden), self.router(self.router_norm(hidden)))
            return torch.add(hidden, self.mlp_post_norm(dense + self.experts_post_norm(routed)))
        if self.is_dense:
            hidden = hidden + self.mlp_post_norm(self.down(self._widen(normed)))
        if self.is_sparse:
            hidden = hidden + self.experts(normed, self.router(normed))
        return hidden

    def _widen(self, normed: Tensor) -> Tensor:
        if self.gate is None:
            return self.activate(self.up(normed))
        inner = torch.mul(self.activate(self.gate(normed)), self.up(normed))
        return inner * self.mlp_gate(normed).sigmoid() if self.mlp_gate else inner


class LayerInput(nn.Module):
    """One layer's own embedding of the token."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        size = architecture.layer_input_size
        self.table = nn.Embedding(architecture.vocab_size, size)
        self.projection = nn.Linear(architecture.hidden_size, size, bias=False)
        self.input_norm = nn.RMSNorm(size, architecture.norm_epsilon)

    def forward(self, input_ids: Tensor, embedded: Tensor) -> Tensor:
        return torch.add(self.table(input_ids), self.input_norm(self.projection(embedded)))


class Decoder(nn.Module):
    rotary_table: Tensor
    layers: list[Layer]

    def __init__(
        self, architecture: Architecture, has_head: bool = True, feature_layers: Container[int] = ()
    ) -> None:
        """Without a head it is a pipeline stage, and gives hidden states in place of logits."""
        super().__init__()
        hidden, vocab_size = architecture.hidden_size, architecture.vocab_size
        context = architecture.context_length
        self.architecture = architecture
        self.has_head = has_head
        self.feature_layers = feature_layers  # whose inputs it gives; the last norm counts as one
        self.embedding = nn.Embedding(vocab_size, hidden)
        self.positions = nn.Embedding(context, hidden) if architecture.learned_positions else None
        with_inputs = range(architecture.layers if architecture.layer_input_size else 0)
        self.layer_inputs = nn.ModuleList(LayerInput(architecture) for _ in with_inputs)
        self.add_module(
            "layers", nn.ModuleList(Layer(architecture, i) for i in range(architecture.layers))
        )
        self.norm = _norm(architecture)
        self.head = None if architecture.tied_embeddings else nn.Linear(hidden, vocab_size, False)
        cap = architecture.logit_softcap
        self.softcap = Softcap(cap) if cap else nn.Identity()
        table = torch.empty(architecture.rope_count * context, architecture.rotary_width)
        self.register_buffer("rotary_table", table)

    def forward(self, inputs: Tensors, attend: Attend) -> dict[str, Tensor]:
        """Inputs and outputs have the engine contract's names."""
        positions = inputs["positions"]
        if (hidden := inputs.get("hidden_in")) is None:
            hidden = self.embedding(inputs["input_ids"])  # [T, hidden]
            if self.positions is not None:
                hidden = torch.add(hidden, self.positions(positions))
        sizes = self.architecture
        rotaries = self.rotaries(positions)
        # All at once, so that their tables lie apart from the layers, which may be streamed.
        own_inputs = [own(inputs["input_ids"], hidden) for own in self.layer_inputs]
        features = [inputs["features_in"]] if "features_in" in inputs else []
        for index, layer in enumerate(self.layers):
            if index in self.feature_layers:
                features.append(hidden)
            own_input = own_inputs[index] if own_inputs else None
            hidden = layer(hidden, rotaries[sizes.rope(index)], attend, inputs, own_input)
        if sizes.layers in self.feature_layers:
            features.append(hidden)
        outputs = {"features_out": torch.cat(features, dim=1)} if features else {}
        if not self.has_head:
            return outputs | {"hidden_out": hidden}
        scored = self.norm(functional.embedding(inputs["logit_rows"], hidden))  # [R, hidden]
        return outputs | {"logits": self.logits(scored)}

    def rotaries(self, positions: Tensor) -> list[Tensor]:
        """The rows' cosines and sines, from each part of the table."""
        context, parts = self.architecture.context_length, range(self.architecture.rope_count)
        rows = [positions + part * context if part else positions for part in parts]
        return [functional.embedding(own, self.rotary_table) for own in rows]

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
