"""Evens out pairs of weights whose sizes trade against each other, and keeps their function.

A key's channel may be huge where the query's is tiny, and so may a row of an MLP's up projection
where the down projection's column is. Every factor is a power of two, so no bit is lost.
"""

from functools import partial

import torch
from torch import Tensor

from specc.compiler.sources.base import ReadWeight, Source
from specc.compiler.sources.text.text_assets import TextAssets
from specc.models.architecture import Architecture


class SmoothedSource:
    def __init__(self, source: Source) -> None:
        self.name, self.revision, self.stored_as = source.name, source.revision, source.stored_as
        self.architecture = source.architecture
        self._source = source

    def read_text_assets(self) -> TextAssets:
        return self._source.read_text_assets()

    def open_weights(self) -> ReadWeight:
        return partial(_read_smoothed, self.architecture, self._source.open_weights())


def _read_smoothed(architecture: Architecture, read: ReadWeight, name: str) -> Tensor:
    weight = read(name)
    if not name.startswith("layers."):
        return weight
    _, _, *path, kind = name.split(".")
    attention, module = architecture.attention, ".".join(path)
    prefix = name.removesuffix(f"{path[-1]}.{kind}") if path else ""
    # Only a gated MLP's output is proportional to its up projection, unless that is clamped.
    is_linear = architecture.mlp.gated and architecture.mlp.activation != "clamped_silu"
    # A head norm would see the change. Models whose layers share a KV cache all have head norms.
    if module == "qkv" and not attention.head_norms:
        factors = _qkv_factors(architecture, read, prefix)
    elif module in ("up", "experts.up") and is_linear:
        factors = _column_sizes(read(f"{prefix}down.weight"))
    elif module in ("down", "experts.down") and is_linear and kind == "weight":
        return weight / _column_sizes(weight).unsqueeze(-2)
    else:
        return weight
    return weight * (factors.unsqueeze(-1) if kind == "weight" else factors)


def _column_sizes(matrices: Tensor) -> Tensor:
    sizes = torch.linalg.vector_norm(matrices, dim=-2)
    return _power_of_two(sizes / sizes.median(-1, keepdim=True).values)


def _qkv_factors(architecture: Architecture, read: ReadWeight, prefix: str) -> Tensor:
    """Returns a factor for each row that makes a key's channel about as large as its queries'."""
    spec, squares = architecture.attention, read(f"{prefix}qkv.weight").square().sum(1)
    if spec.qkv_bias:
        squares += read(f"{prefix}qkv.bias").square()
    by_head, half = squares.view(-1, spec.head_size), architecture.rotary_width // 2
    # The rotation mixes these pairs of channels, so they must share a factor.
    pairs = by_head[:, :half] + by_head[:, half : 2 * half]
    by_head = torch.cat([pairs, pairs, by_head[:, 2 * half :]], 1)
    queries, keys, values = by_head.split_with_sizes(spec.head_counts)
    queries = queries.view(spec.kv_heads, -1, spec.head_size)
    excess = _power_of_two((keys / queries.mean(1)) ** 0.25)
    for_queries = excess.repeat_interleave(queries.shape[1], 0)
    return torch.cat([for_queries, 1 / excess, torch.ones_like(values)]).flatten()


def _power_of_two(factors: Tensor) -> Tensor:
    """Rounds to the nearest power of two. A row or column of zeros gets a factor of 1."""
    return factors.log2().round().nan_to_num(0, 0, 0).exp2()
