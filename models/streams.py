"""Hyper-connections (Zhu et al., 2025) as in Qwen4, whose layers pass on several residual streams.

The streams lie side by side in a row. A block reads a gated sum of them, and adds its output to
each with a weight of its own.
"""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor, nn

from specc.models.architecture import Architecture
from specc.models.operators import Operators


class StreamMixer(nn.Module):
    """Reads the streams. The norms' weights include the division by their number."""

    def __init__(self, model: Architecture) -> None:
        super().__init__()
        norms = (nn.RMSNorm(model.hidden_size, model.norm_epsilon) for _ in range(model.streams))
        self.norms = nn.ModuleList(norms)
        self.narrowing = nn.Linear(model.residual_width, model.stream_rank, bias=False)
        self.widening = nn.Linear(model.stream_rank, model.residual_width, bias=False)

    def read(self, ops: Operators, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Returns their gated sum, and the normalised streams."""
        count = len(self.norms)
        normed = torch.cat([*map(ops.norm, ops.split(streams, count), self.norms)], dim=1)
        gates = ops.linear(ops.linear(normed, self.narrowing, "silu"), self.widening, "sigmoid")
        return reduce(torch.add, ops.split(gates * normed, count)), normed


class HyperConnection(StreamMixer):
    def __init__(self, model: Architecture) -> None:
        super().__init__(model)
        self.injection = nn.Linear(model.residual_width, model.streams, bias=False)

    def around(self, ops: Operators, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        rows, normed = self.read(ops, streams)
        copies = torch.cat([block(rows)] * len(self.norms), dim=1)
        return streams + ops.scale_parts(copies, ops.linear(normed, self.injection, "sigmoid"))
