"""What some layers have in place of attention: a state of fixed size, which each token advances.

The call's `updates` say which state each row advances. docs/design.md explains them.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.architecture import Architecture

Tensors = Mapping[str, Tensor]  # by the engine contract's names


class Recurrence(nn.Module):
    kind: str

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.sizes = architecture
        self.state_names = [f"{self.kind}_{part}.{layer}" for part in ("states", "tail")]

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        """Takes one token's input, which is all that a replay has. Both are flat."""
        raise NotImplementedError

    def run(self, tensors: Tensors, inputs: Tensor, queries: Tensor) -> Tensor:
        """Each row's query times the state after that row, summed over the last axis but one."""
        states, tail = (tensors[name] for name in self.state_names)
        stack, results = {-1: torch.zeros_like(states[0])}, {}
        for row, entry, source, destination in tensors["updates"].tolist():
            if row >= 0 and entry >= 0:
                tail[entry] = inputs[row]
            before = states[source] if source >= 0 else stack[source]
            state = self.advance(before, inputs[row] if row >= 0 else tail[entry])
            (states if destination >= 0 else stack)[destination] = state
            if row >= 0:
                results[row] = (state.view(*queries.shape[1:-1], -1) * queries[row]).sum(-2)
        return torch.stack([results[row] for row in range(len(inputs))])


class CausalConv(Recurrence):
    """Its state is each channel's last inputs."""

    kind = "conv"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        channels = architecture.conv_channels(layer)
        self.activation = "silu" if architecture.mixer(layer) == "delta" else "none"
        self.weight = nn.Parameter(torch.empty(architecture.conv_taps, channels))
        self.bias = nn.Parameter(torch.empty(channels)) if architecture.conv_bias else None

    def forward(self, tensors: Tensors, rows: Tensor) -> Tensor:
        sums = self.run(tensors, rows.float(), self.weight.expand(len(rows), -1, -1))
        sums = sums if self.bias is None else sums + self.bias
        return (functional.silu(sums) if self.activation == "silu" else sums).to(rows.dtype)

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        return torch.cat([state[len(given) :], given])


class DeltaRule(Recurrence):
    """Each head's state is a matrix that recalls a value for a key."""

    kind = "delta"

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__(architecture, layer)
        self.log_rate = nn.Parameter(torch.empty(architecture.delta_value_heads))
        self.time_bias = nn.Parameter(torch.empty(architecture.delta_value_heads))
        self.gain = nn.Parameter(torch.empty(architecture.delta_value_size))

    def forward(self, tensors: Tensors, qkv: Tensor, gates: Tensor) -> Tensor:
        sizes, count = self.sizes, len(qkv)
        heads, key_heads, size = (
            sizes.delta_value_heads,
            sizes.delta_key_heads,
            sizes.delta_key_size,
        )
        pairs, values = qkv.float().tensor_split([2 * key_heads * size], dim=1)
        pairs = pairs.view(count, 2, key_heads, size).repeat_interleave(heads // key_heads, dim=2)
        queries, keys = (pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        time, strength = gates.float().view(count, 2, heads).unbind(1)
        decay = (-self.log_rate.float().exp() * functional.softplus(time + self.time_bias)).exp()
        scalars = torch.stack([decay, strength.sigmoid()], dim=2)
        inputs = torch.cat([keys, values.view(count, heads, -1), scalars], dim=2).flatten(1)
        recalled = self.run(tensors, inputs, queries[..., None] * size**-0.5)
        normed = functional.rms_norm(recalled, self.gain.shape, eps=sizes.norm_epsilon)
        return (normed * self.gain).flatten(1).to(qkv.dtype)

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        heads, size = self.sizes.delta_value_heads, self.sizes.delta_key_size
        key, value, decay, strength = given.view(heads, 1, -1).tensor_split([size, -2, -1], dim=2)
        state = state.view(heads, size, -1) * decay
        return state.baddbmm_(key.mT, (value - key @ state) * strength).flatten()


class GatedDeltaNet(nn.Module):
    """Qwen3.5's."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        project = partial(nn.Linear, architecture.hidden_size, bias=False)
        self.width = architecture.delta_value_heads * architecture.delta_value_size
        self.qkv = project(architecture.conv_channels(layer))
        self.conv = CausalConv(architecture, layer)
        self.gates = project(2 * architecture.delta_value_heads)
        self.delta = DeltaRule(architecture, layer)
        self.output_gate = project(self.width)

    def forward(self, normed: Tensor, tensors: Tensors) -> Tensor:
        recalled = self.delta(tensors, self.conv(tensors, self.qkv(normed)), self.gates(normed))
        return torch.mul(recalled, functional.silu(self.output_gate(normed)))


class GatedConv(nn.Module):
    """LFM2's."""

    def __init__(self, architecture: Architecture, layer: int) -> None:
        super().__init__()
        self.width = hidden = architecture.hidden_size
        project = partial(nn.Linear, hidden, hidden, architecture.conv_bias)
        self.input_gate, self.values = project(), project()
        self.conv = CausalConv(architecture, layer)
        self.output_gate = project()

    def forward(self, normed: Tensor, tensors: Tensors) -> Tensor:
        convolved = self.conv(tensors, self.input_gate(normed) * self.values(normed))
        return torch.mul(convolved, self.output_gate(normed))
