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
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # These are the constants of gpt-oss's `clamped_silu`.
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


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    if activation != "clamped_silu":
        return ACTIVATIONS[activation](gate) * up
    gate = gate.clamp(max=SWIGLU_LIMIT)
    return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)


class _ExpertMatrices(nn.Module):
    def __init__(self, spec: ExpertsSpec, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.count, outputs, inputs))
        self.bias = nn.Parameter(torch.empty(spec.count, outputs)) if spec.bias else None


class Experts(nn.Module):
    def __init__(self, spec: ExpertsSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        self.gate = _ExpertMatrices(spec, hidden_size, spec.size) if spec.gated else None
        self.up = _ExpertMatrices(spec, hidden_size, spec.size)
        self.down = _ExpertMatrices(spec, spec.size, hidden_size)
        self.choice_bias = nn.Parameter(torch.empty(spec.count)) if spec.sigmoid else None

    @property
    def first_matrices(self) -> list[nn.Module]:
        return [*map(self.get_submodule, self.spec.first_matrices)]

    def forward(self, normed: Tensor, router_logits: Tensor) -> Tensor:
        activation, output = self.spec.activation, torch.zeros_like(normed)
        shares, chosen = self._route(router_logits.float())  # [T, k]
        # A quantised matrix is widened each time that its weight is read.
        weights = {part: part.weight for part in (self.gate, self.up, self.down) if part}

        def apply(part: _ExpertMatrices, expert: int, rows: Tensor) -> Tensor:
            bias = None if part.bias is None else part.bias[expert]
            return functional.linear(rows, weights[part][expert], bias)

        for expert in sorted({*chosen.flatten().tolist()}):
            rows, ranks = torch.where(chosen == expert)
            inner = apply(self.up, expert, normed[rows])
            if self.gate:
                inner = _gated(activation, apply(self.gate, expert, normed[rows]), inner)
            else:
                inner = ACTIVATIONS[activation](inner)
            share = shares[rows, ranks, None].to(output.dtype)
            output[rows] += apply(self.down, expert, inner) * share
        return output

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        spec = self.spec
        if self.choice_bias is None:
            shares, chosen = logits.softmax(1).topk(spec.chosen)
        else:
            chosen = (logits.sigmoid() + self.choice_bias).topk(spec.chosen).indices
            shares = logits.sigmoid().gather(1, chosen)
        if spec.normalize:
            shares = shares / (shares.sum(1, keepdim=True) + spec.share_epsilon)
        return shares, chosen


class Operators:
    """Runs the operators of one forward pass. The modules that it is given hold the weights.

    Whoever owns the KV cache must add `attention`.
    """

    lookahead: Tensor | None = None  # [T, 1]: how many later rows of its image each row sees.

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.tensors = dict(tensors or {})  # These are the pass's inputs and states.

    def embedding(self, ids: Tensor, table: Any) -> Tensor:
        return functional.embedding(ids, table.weight)

    def where_given(self, given: Tensor, own: Tensor) -> Tensor:
        """Takes the rows with a negative id from `given`, and the others from `own`."""
        return torch.where(self.tensors["input_ids"][:, None] < 0, given, own)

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

    def attention(
        self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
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

    def scale_parts(self, rows: Tensor, factors: Tensor) -> Tensor:
        """Cuts each row into equal parts, and multiplies each part by one of the row's factors."""
        return (torch.unflatten(rows, 1, (factors.shape[1], -1)) * factors[:, :, None]).flatten(1)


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


def attend(
    queries: Tensor, entries: Tensor, mask: Tensor, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Attends to N cache entries [N, 2, kv heads, head size] wherever the mask [T, N] is true."""
    queries, (keys, values) = queries.transpose(0, 1)[None], entries.permute(1, 2, 0, 3)[:, None]
    if spec.softcap:  # torch's attention takes no cap, so the cap's effect becomes a bias.
        scores = queries @ keys.repeat_interleave(spec.heads // spec.kv_heads, 1).mT * spec.scale
        mask = (Operators().softcap(scores, spec.softcap) - scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:  # A sink is an entry of zeros, whose score is a bias too.
        keys, values = (functional.pad(own, (0, 0, 0, 1)) for own in (keys, values))
        biases = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask[0]
        biases = biases.expand(spec.heads, -1, -1)
        mask = torch.cat([biases, sinks.float()[:, None, None].expand_as(biases[..., :1])], dim=2)
    output = functional.scaled_dot_product_attention(
        queries, keys, values, mask, scale=spec.scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)
