"""Divides a target among ranks: its layers into stages, and a stage's heads and MLP into shards.

Each rank's share is written as a small model of its own, with its layers counted from 0.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from specc.compiler.sources.base import ReadWeight
from specc.models.architecture import Architecture
from specc.models.decoder import SHARDED_BY_INPUTS, SHARDED_BY_OUTPUTS
from specc.runtime.bundle.contract import Contract, decoder_contract, with_features
from specc.runtime.engines.backends import CAPABILITIES
from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_RANKS

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """The part of a target that one rank runs."""

    whole: Architecture
    layers: range
    shard: int = 0
    shards: int = 1
    all_feature_layers: Sequence[int] = ()  # They count within the whole target, and are sorted.

    @property
    def feature_layers(self) -> list[int]:
        """The last stage can also give the input of the last norm as a feature."""
        start, stop = self.layers.start, self.layers.stop
        own = range(start, stop + (stop == len(self.whole.layers)))
        return [n - start for n in self.all_feature_layers if n in own]

    @property
    def has_embedding(self) -> bool:
        return self.layers.start == 0

    @property
    def has_head(self) -> bool:
        return self.layers.stop == len(self.whole.layers) and self.shard == 0

    @property
    def architecture(self) -> Architecture:
        stage, shards = self.whole.with_layers(self.layers), self.shards
        if shards == 1:
            return stage
        heads, kv_heads = stage.attention.heads // shards, stage.attention.kv_heads // shards
        shard = stage.with_attention(heads=heads, kv_heads=kv_heads)
        return shard.with_mlp(size=stage.mlp.size // shards)

    def contract(self, types: Mapping[str, str], head_tokens: Sequence[int]) -> Contract:
        ends = self.has_embedding, self.has_head
        earlier = sum(layer < self.layers.start for layer in self.all_feature_layers)
        plain = decoder_contract(self.architecture, types, *ends, head_tokens)
        return with_features(plain, self.whole.hidden_size, earlier, len(self.feature_layers))

    def renamed(self, by_weight: Mapping[str, T]) -> dict[str, T]:
        """Gives weights of the whole model the names that they have in this share."""
        return {_shifted(name, -self.layers.start): value for name, value in by_weight.items()}

    def whole_name(self, name: str) -> str:
        """Returns the name that a weight of this share has in the whole model."""
        return _shifted(name, self.layers.start)

    def read(self, read_whole: ReadWeight, name: str) -> Tensor:
        weight = read_whole(self.whole_name(name))
        if self.shards == 1 or not (cut := sharded_axis(name, self.whole)):
            return weight
        axis, borders = cut
        sections = weight.tensor_split(borders, axis)
        return torch.cat([own.chunk(self.shards, axis)[self.shard] for own in sections], axis)


def _shifted(name: str, layers: int) -> str:
    return re.sub(r"^layers\.(\d+)", lambda own: f"layers.{int(own[1]) + layers}", name)


def divide(name: str, whole: Architecture, backend: str, stages: int, shards: int) -> list[Share]:
    """Returns each rank's share. Rank 0 is in the last stage, which has the fewest layers."""
    if not (stages >= 1 and shards >= 1 and stages * shards <= MAX_RANKS):
        raise SpeccError(f"--stages times --tensor-parallel must be from 1 to {MAX_RANKS}")
    if shards > 1 and not CAPABILITIES[backend].tensor_parallel:
        raise SpeccError("--tensor-parallel needs --backend torch; --stages works on any")
    attention, layers = whole.attention, len(whole.layers)
    if stages > 1 and (whole.layer_input_size or any(own.shares_kv for own in whole.attentions)):
        raise SpeccError(
            f"--stages cannot part the layers of {name}, which share embeddings or KV caches; "
            "use a --memory-budget"
        )
    obstacles = {
        "experts": whole.experts.count,
        "norms that span all heads": attention.joint_head_norms,
        "recurrent layers": whole.recurrent,
        "uneven layers": len({(*own.head_counts, own.head_size) for own in whole.attentions}) > 1,
        "value norms": attention.value_norm,
    }
    if shards > 1 and (obstacle := next(filter(obstacles.get, obstacles), None)):
        raise SpeccError(f"--tensor-parallel cannot divide the {obstacle} of {name}; use --stages")
    if stages > layers:
        raise SpeccError(f"{name} has {layers} layers, too few for --stages {stages}")
    counts = {
        "heads": attention.heads,
        "key-value heads": attention.kv_heads,
        "MLP columns": whole.mlp.size,
    }
    for what, count in counts.items():
        if count % shards:
            fitting = [n for n in range(1, 65) if not any(c % n for c in counts.values())]
            raise SpeccError(
                f"--tensor-parallel {shards} does not divide the {count} {what} of {name}; "
                f"use {' or '.join(map(str, fitting))}"
            )
    borders = [-(-stage * layers // stages) for stage in range(stages + 1)]
    return [
        Share(whole, range(borders[stage], borders[stage + 1]), shard, shards)
        for stage in (stages - 1, *range(stages - 1))
        for shard in range(shards)
    ]


def sharded_axis(name: str, architecture: Architecture) -> tuple[int, list[int]] | None:
    """Returns the axis that tensor parallelism divides in a weight, and its sections' borders.

    Each section is divided by itself, so that a shard has its own queries, keys and values.
    """
    *_, module, kind = f".{name}".split(".")
    if module in SHARDED_BY_OUTPUTS:
        own = architecture.attention
        borders = [own.width, own.width + own.kv_heads * own.head_size]
        return 0, borders if module == "qkv" else []
    return (1, []) if module in SHARDED_BY_INPUTS and kind == "weight" else None
