"""The recurrent operators in plain torch. Each keeps a fixed-size state that a token advances.

A call's `updates` say which state each row advances. docs/design.md explains them.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from specc.models.layer_specs import ConvSpec, DeltaSpec, ScanSpec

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


class _DecayingHeads(Recurrence):
    """Each head's state is a matrix that maps a key to a value, and decays with each token."""

    def __init__(self, spec: DeltaSpec, layer: int, gain_size: int) -> None:
        super().__init__("delta", layer)
        self.spec = spec
        self.log_rate = nn.Parameter(torch.empty(spec.value_heads))
        self.time_bias = nn.Parameter(torch.empty(spec.value_heads))
        self.gain = nn.Parameter(torch.empty(gain_size))

    def advance(self, state: Tensor, given: Tensor) -> Tensor:
        heads, size = self.spec.value_heads, self.spec.key_size
        key, value, decay, strength = given.view(heads, 1, -1).tensor_split([size, -2, -1], dim=2)
        state = state.view(heads, size, -1) * decay
        return state.baddbmm_(key.mT, self._change(state, key, value) * strength).flatten()

    def _change(self, state: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Returns what a token of full strength adds to the value that its key recalls."""
        raise NotImplementedError

    def _by_value_head(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, keys and values in fp32, each [rows, value_heads, size]."""
        spec = self.spec
        pairs, values = qkv.float().tensor_split([2 * spec.key_heads * spec.key_size], dim=1)
        pairs = pairs.view(len(qkv), 2, spec.key_heads, spec.key_size)
        queries, keys = pairs.repeat_interleave(spec.value_heads // spec.key_heads, dim=2).unbind(1)
        return queries, keys, values.view(len(qkv), spec.value_heads, spec.value_size)

    def _step_and_decay(self, times: Tensor) -> tuple[Tensor, Tensor]:
        step = functional.softplus(times.float() + self.time_bias)
        return step, (-self.log_rate.float().exp() * step).exp()


class DeltaRule(_DecayingHeads):
    """The gated delta rule, and then an RMS norm of each head."""

    def __init__(self, spec: DeltaSpec, layer: int) -> None:
        super().__init__(spec, layer, spec.value_size)

    def forward(self, tensors: Tensors, qkv: Tensor, gates: Tensor) -> Tensor:
        spec, (*pair, values) = self.spec, self._by_value_head(qkv)
        queries, keys = (own * (own.square().sum(2, keepdim=True) + 1e-6).rsqrt() for own in pair)
        time, strength = gates.float().view(len(qkv), 2, spec.value_heads).unbind(1)
        _, decay = self._step_and_decay(time)
        scalars = torch.stack([decay, strength.sigmoid()], dim=2)
        inputs = torch.cat([keys, values, scalars], dim=2).flatten(1)
        recalled = self.run(tensors, inputs, queries[..., None] * spec.key_size**-0.5)
        normed = functional.rms_norm(recalled, self.gain.shape, eps=spec.epsilon)
        return (normed * self.gain).flatten(1).to(qkv.dtype)

    def _change(self, state: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return value - key @ state


class SelectiveScan(_DecayingHeads):
    """Mamba-2's scan, then a gate, and then an RMS norm over the heads that share a key."""

    def __init__(self, spec: ScanSpec, layer: int) -> None:
        super().__init__(spec, layer, spec.width)
        self.skip = nn.Parameter(torch.empty(spec.value_heads))

    def forward(self, tensors: Tensors, qkv: Tensor, times: Tensor, gate: Tensor) -> Tensor:
        queries, keys, values = self._by_value_head(qkv)
        step, decay = self._step_and_decay(times)
        inputs = torch.cat([keys, values, torch.stack([decay, step], dim=2)], dim=2).flatten(1)
        recalled = self.run(tensors, inputs, queries[..., None]) + values * self.skip[:, None]
        groups = (recalled.flatten(1) * gate).view(len(qkv), self.spec.key_heads, -1)
        normed = functional.rms_norm(groups, groups.shape[2:], eps=self.spec.epsilon)
        return (normed.flatten(1) * self.gain).to(qkv.dtype)

    def _change(self, state: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return value
