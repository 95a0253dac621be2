"""The fused operators in which the decoder is written, and their reference in plain torch.

docs/cpu-operators.md defines them. Another implementation subclasses `Operators`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.layer_specs import AttentionSpec, ExpertsSpec
from specc.models.recurrent import CausalConv, DeltaRule, SelectiveScan, Tensors

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda rows: (positive := functional.relu(rows)) * positive,
}
_LINEAR_ACTIVATIONS = ACTIVATIONS | {"none": lambda rows: rows, "sigmoid": torch.sigmoid}


@dataclass
class Normed:
    """An input with the norm that goes before it, which an operator may fuse with its matmul."""

    rows: Tensor
    norm: nn.Module | None

    @cached_property
    def value(self) -> Tensor:
        """The normalised rows. They are computed once, however many operators read them."""
        return self.norm(self.rows) if self.norm else self.rows


Rows = Tensor | Normed


class HeadNorms(nn.Module):
    """RMS norms of the queries, keys and values: of each head, or of all heads jointly."""

    def __init__(self, spec: AttentionSpec, epsilon: float) -> None:
        super().__init__()
        self.spec, self.epsilon = spec, epsilon
        self.widths = [count * spec.head_size for count in spec.head_counts]
        sizes = self.widths if spec.joint_head_norms else [spec.head_size] * 3
        self.query = nn.RMSNorm(sizes[0], epsilon)
        self.key = None if spec.shares_kv else nn.RMSNorm(sizes[1], epsilon)
        self.value = nn.RMSNorm(sizes[2], epsilon) if self.key and spec.value_norm else None

    def forward(self, qkv: Tensor) -> Tensor:
        parts = qkv.split_with_sizes(self.widths, dim=1)
        normed = [
            norm(torch.unflatten(x, 1, (-1, len(norm.weight)))).flatten(1) if norm else x
            for norm, x in zip((self.query, self.key, self.value), parts, strict=True)
        ]
        return torch.cat(normed, dim=1)


class _ExpertMatrices(nn.Module):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))


class Experts(nn.Module):
    def __init__(self, spec: ExpertsSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.gate = _ExpertMatrices(spec.count, hidden_size, spec.size)
        self.up = _ExpertMatrices(spec.count, hidden_size, spec.size)
        self.down = _ExpertMatrices(spec.count, spec.size, hidden_size)

    def forward(self, normed: Tensor, router_logits: Tensor) -> Tensor:
        spec, output = self.spec, torch.zeros_like(normed)
        shares, chosen = router_logits.float().softmax(1).topk(spec.chosen)  # [T, k]
        if spec.normalize:
            shares /= shares.sum(1, keepdim=True)
        matrices = [part.weight for part in (self.gate, self.up, self.down)]
        for expert in sorted({*chosen.flatten().tolist()}):
            rows, ranks = torch.where(chosen == expert)
            gate, up, down = (matrix[expert] for matrix in matrices)
            inner = ACTIVATIONS[spec.activation](normed[rows] @ gate.T) * (normed[rows] @ up.T)
            output[rows] += inner @ down.T * shares[rows, ranks, None].to(output.dtype)
        return output


class Operators:
    """Runs the operators of one forward pass. The modules that it is given hold the weights.

    Whoever owns the KV cache must add `attention`.
    """

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.tensors = dict(tensors or {})  # These are the pass's inputs and states.

    def embedding(self, ids: Tensor, table: Any) -> Tensor:
        return functional.embedding(ids, table.weight)

    def linear(
        self,
        rows: Rows,
        matrix: Any,
        activation: str = "none",
        gate: Any = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Returns residual + activation(matrix(rows)).

        With a gate, it returns residual + activation(gate(rows)) * matrix(rows).
        """
        rows, activate = value_of(rows), _LINEAR_ACTIVATIONS[activation]
        if isinstance(matrix, nn.Embedding):  # The output head is tied to this table.
            return plus(residual, activate(functional.linear(rows, matrix.weight)))
        result = activate(gate(rows)) * matrix(rows) if gate else activate(matrix(rows))
        return plus(residual, result)

    def experts(
        self, rows: Rows, router_logits: Tensor, experts: Experts, residual: Tensor | None = None
    ) -> Tensor:
        return plus(residual, experts(value_of(rows), router_logits))

    def norm(self, rows: Tensor, norm: nn.Module | None, residual: Tensor | None = None) -> Tensor:
        return plus(residual, Normed(rows, norm).value)

    def head_norms(self, qkv: Tensor, norms: HeadNorms) -> Tensor:
        return norms(qkv)  # type: ignore[no-any-return]

    def softcap(self, values: Tensor, cap: float) -> Tensor:
        return torch.tanh(values / cap) * cap

    def attention(self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec) -> Tensor:
        """Caches the rows' keys and values, and returns the attention's output [T, spec.width]."""
        raise NotImplementedError

    def causal_conv(self, rows: Tensor, conv: CausalConv) -> Tensor:
        return conv.forward(self.tensors, rows)

    def delta_rule(self, qkv: Tensor, gates: Tensor, rule: DeltaRule) -> Tensor:
        return rule.forward(self.tensors, qkv, gates)

    def selective_scan(
        self, qkv: Tensor, times: Tensor, gate: Tensor, scan: SelectiveScan
    ) -> Tensor:
        return scan.forward(self.tensors, qkv, times, gate)

    def split(self, rows: Tensor, parts: int) -> Sequence[Tensor]:
        return rows.chunk(parts, dim=1)


def value_of(rows: Rows) -> Tensor:
    return rows.value if isinstance(rows, Normed) else rows


def plus(residual: Tensor | None, rows: Tensor) -> Tensor:
    return rows if residual is None else residual + rows


def rotated_heads(qkv: Tensor, rotary: Tensor, spec: AttentionSpec) -> tuple[Tensor, ...]:
    """Returns the queries, keys and values in fp32, each [T, heads, head size], after RoPE."""
    heads = torch.unflatten(qkv.float(), 1, (-1, spec.head_size))
    queries, keys, values = heads.split_with_sizes(spec.head_counts, dim=1)
    cos, sin = rotary[:, None].tensor_split(2, dim=2)

    def rotate(own: Tensor) -> Tensor:
        first, second, rest = own.tensor_split([cos.shape[2], rotary.shape[1]], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    return rotate(queries), rotate(keys), values


def attend(queries: Tensor, entries: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Attends to N cache entries [N, 2, kv heads, head size] wherever the mask [T, N] is true."""
    queries, (keys, values) = queries.transpose(0, 1)[None], entries.permute(1, 2, 0, 3)[:, None]
    if spec.softcap:  # torch's attention takes no cap, so the cap's effect becomes a bias.
        scores = queries @ keys.repeat_interleave(spec.heads // spec.kv_heads, 1).mT * spec.scale
        mask = (Operators().softcap(scores, spec.softcap) - scores).masked_fill(~mask, -torch.inf)
    output = functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=spec.scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)
