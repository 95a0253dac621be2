"""Tensor parallelism: joins the ranks' shards of each layer with DTensor's parallel styles."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from specc.models.decoder import SHARDED_BY_INPUTS, SHARDED_BY_OUTPUTS, Decoder


def join_shards(decoder: Decoder, group: Any, device: torch.device) -> None:
    """The decoder holds this rank's heads and MLP columns. A layer then all-reduces twice."""
    mesh = DeviceMesh.from_group(group, device.type)
    for layer in decoder.layers:
        for name, linear in layer.named_children():
            if name in SHARDED_BY_OUTPUTS:
                _declare(linear, mesh, weight=Shard(0), bias=Shard(0))
                parallelize_module(linear, mesh, ColwiseParallel(), src_data_rank=None)
            elif name in SHARDED_BY_INPUTS:
                _declare(linear, mesh, weight=Shard(1), bias=Replicate())
                parallelize_module(linear, mesh, RowwiseParallel(), src_data_rank=None)


def _declare(linear: nn.Module, mesh: DeviceMesh, **placements: Shard | Replicate) -> None:
    """Marks the parameters as shards that are already in place, so that no rank sends any."""
    for name, local in list(linear.named_parameters()):
        whole = DTensor.from_local(local.data, mesh, [placements[name]], run_check=False)
        linear.register_parameter(name, nn.Parameter(whole, requires_grad=False))
