"""The recurrent operators in plain torch. Each keeps a fixed-size state that a token advances.

A call's `updates` say which state each row advances. docs/design.md explains them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.layer_specs import ConvSpec, DeltaSpec

Tensors = Mapping[str, Tensor]  # The keys are the engine contract's names.


class Recurrence(nn.Module):
    def __init__(self, kind: str, layer: int) -> None:
        super().__init__()
        self.state_names = [f"{kind}_{part}.{layer}" for part in ("states", "tail")]

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        """Returns the flat state after one more token, from the input that the tail keeps."""
        raise NotImplementedError

    def run(self, tensors: Tensors, inputs: Tensor, queries: Tensor) -> Tensor:
        """Applies the updates in order. Each row's result is its query times its new state."""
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
    """A depthwise convolution over tokens. Its state is each channel's last inputs."""

    def __init__(self, spec: ConvSpec, layer: int) -> None:
        super().__init__("conv", layer)
        self.spec = spec
        self.weight = nn.Parameter(torch.empty(spec.taps, spec.channels))
        self.bias = nn.Parameter(torch.empty(spec.channels)) if spec.bias else None

    def forward(self, tensors: Tensors, rows: Tensor) -> Tensor:
        sums = self.run(tensors, rows.float(), self.weight.expand(len(rows), -1, -1))
        sums = sums if self.bias is None else sums + self.bias
        return (functional.silu(sums) if self.spec.activation == "silu" else sums).to(rows.dtype)

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        return torch.cat([state[len(given) :], given])


class DeltaRule(Recurrence):
    """The gated delta rule. Each head's state is a matrix that maps a key to a value."""

    def __init__(self, spec: DeltaSpec, layer: int) -> None:
        super().__init__("delta", layer)
        self.spec = spec
        self.log_rate = nn.Parameter(torch.empty(spec.value_heads))
        self.time_bias = nn.Parameter(torch.empty(spec.value_heads))
        self.gain = nn.Parameter(torch.empty(spec.value_size))

    def forward(self, tensors: Tensors, qkv: Tensor, gates: Tensor) -> Tensor:
        spec, count = self.spec, len(qkv)
        heads, key_heads, size = spec.value_heads, spec.key_heads, spec.key_size
        pairs, values = qkv.float().tensor_split([2 * key_heads * size], dim=1)
        pairs = pairs.view(count, 2, key_heads, size).repeat_interleave(heads // key_heads, dim=2)
        queries, keys = (pairs * (pairs.square().sum(3, keepdim=True) + 1e-6).rsqrt()).unbind(1)
        time, strength = gates.float().view(count, 2, heads).unbind(1)
        decay = (-self.log_rate.float().exp() * functional.softplus(time + self.time_bias)).exp()
        scalars = torch.stack([decay, strength.sigmoid()], dim=2)
        inputs = torch.cat([keys, values.view(count, heads, -1), scalars], dim=2).flatten(1)
        recalled = self.run(tensors, inputs, queries[..., None] * size**-0.5)
        normed = functional.rms_norm(recalled, self.gain.shape, eps=spec.epsilon)
        return (normed * self.gain).flatten(1).to(qkv.dtype)

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        heads, size = self.spec.value_heads, self.spec.key_size
        key, value, decay, strength = given.view(heads, 1, -1).tensor_split([size, -2, -1], dim=2)
        state = state.view(heads, size, -1) * decay
        return state.baddbmm_(key.mT, (value - key @ state) * strength).flatten()
