"""The recurrent mixers: the projections around each recurrent operator."""

from functools import partial

from torch import Tensor, nn

from specc.models.layer_specs import ConvSpec, DeltaSpec, ScanSpec
from specc.models.operators import Operators, Rows
from specc.models.recurrent import CausalConv, DeltaRule, SelectiveScan


class GatedDeltaNet(nn.Module):
    """The recurrent mixer of Qwen3.5."""

    def __init__(self, spec: DeltaSpec, hidden_size: int, layer: int) -> None:
        super().__init__()
        project = partial(nn.Linear, hidden_size, bias=False)
        self.width = spec.width
        self.qkv = project(spec.conv.channels)
        self.conv = CausalConv(spec.conv, layer)
        self.gates = project(2 * spec.value_heads)
        self.delta = DeltaRule(spec, layer)
        self.output_gate = project(self.width)

    def forward(self, ops: Operators, rows: Rows) -> Tensor:
        qkv = ops.causal_conv(ops.linear(rows, self.qkv), self.conv)
        recalled = ops.delta_rule(qkv, ops.linear(rows, self.gates), self.delta)
        return recalled * ops.linear(rows, self.output_gate, self.delta.spec.gate)


class Mamba2(nn.Module):
    """The recurrent mixer of Granite 4's hybrids and of Nemotron-H."""

    def __init__(self, spec: ScanSpec, hidden_size: int, layer: int) -> None:
        super().__init__()
        project = partial(nn.Linear, hidden_size, bias=False)
        self.width = spec.width
        self.qkv = project(spec.conv.channels)
        self.conv = CausalConv(spec.conv, layer)
        self.gates = project(spec.value_heads)
        self.output_gate = project(self.width)
        self.scan = SelectiveScan(spec, layer)

    def forward(self, ops: Operators, rows: Rows) -> Tensor:
        qkv = ops.causal_conv(ops.linear(rows, self.qkv), self.conv)
        times, gate = ops.linear(rows, self.gates), ops.linear(rows, self.output_gate, "silu")
        return ops.selective_scan(qkv, times, gate, self.scan)


class GatedConv(nn.Module):
    """The recurrent mixer of LFM2."""

    def __init__(self, spec: ConvSpec, layer: int) -> None:
        super().__init__()
        self.width = spec.channels
        project = partial(nn.Linear, self.width, self.width, spec.bias)
        self.input_gate, self.values = project(), project()
        self.conv = CausalConv(spec, layer)
        self.output_gate = project()

    def forward(self, ops: Operators, rows: Rows) -> Tensor:
        gated = ops.linear(rows, self.input_gate) * ops.linear(rows, self.values)
        return ops.causal_conv(gated, self.conv) * ops.linear(rows, self.output_gate)


def recurrent_mixer(
    spec: ConvSpec | DeltaSpec, hidden_size: int, layer: int
) -> GatedConv | GatedDeltaNet | Mamba2:
    if isinstance(spec, ConvSpec):
        return GatedConv(spec, layer)
    if isinstance(spec, ScanSpec):
        return Mamba2(spec, hidden_size, layer)
    return GatedDeltaNet(spec, hidden_size, layer)
