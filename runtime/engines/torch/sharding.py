"""Tensor parallelism: joins the ranks' shards of each layer."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from specc.models.decoder import SHARDED_BY_INPUTS, SHARDED_BY_OUTPUTS, Decoder
from specc.models.operators import plus


class SummedInRankOrder(nn.Module):
    """A shard of a matrix's inputs. An all-reduce would choose its order by the number of rows."""

    def __init__(self, shard: nn.Linear, group: Any) -> None:
        super().__init__()
        self.shard, self.bias, self._group = shard, shard.bias, group
        shard.register_parameter("bias", None)

    def forward(self, rows: Tensor) -> Tensor:
        return self.join(self.shard(rows))

    def join(self, own: Tensor) -> Tensor:
        parts = own.new_empty(distributed.get_world_size(self._group) * len(own), own.shape[1])
        distributed.all_gather_into_tensor(parts, own, self._group)
        total, *others = parts.view(-1, *own.shape)
        return plus(self.bias, sum(others, total))


def join_exactly(decoder: Decoder, group: Any) -> None:
    """Like `join_shards`, but no row's sum depends on the other rows."""
    for layer in decoder.layers:
        for name in SHARDED_BY_INPUTS:
            layer.set_submodule(name, SummedInRankOrder(getattr(layer, name), group))


def join_shards(decoder: Decoder, group: Any, device: torch.device) -> None:
    """The decoder holds this rank's heads and MLP columns. A layer then all-reduces twice."""
    # These take seconds to import.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

    mesh = DeviceMesh.from_group(group, device.type)

    def declare(linear: nn.Module, **placements: Shard | Replicate) -> None:
        """Marks the parameters as shards that are already in place, so that no rank sends any."""
        for name, local in list(linear.named_parameters()):
            whole = DTensor.from_local(local.data, mesh, [placements[name]], run_check=False)
            linear.register_parameter(name, nn.Parameter(whole, requires_grad=False))

    style: parallel.ParallelStyle
    for name, linear in (child for layer in decoder.layers for child in layer.named_children()):
        if name in SHARDED_BY_OUTPUTS:
            declare(linear, weight=Shard(0), bias=Shard(0))
            style = parallel.ColwiseParallel()
        elif name in SHARDED_BY_INPUTS:
            declare(linear, weight=Shard(1), bias=Replicate())
            style = parallel.RowwiseParallel()
        else:
            continue
        parallel.parallelize_module(linear, mesh, style, src_data_rank=None)
