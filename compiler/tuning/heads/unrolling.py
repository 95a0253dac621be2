"""Runs a head from many roots of one text at once, as it would draft the true next tokens."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import functional

from specc.models.architecture import Architecture
from specc.models.heads import Head
from specc.runtime.engines.torch.plain import rotate


class _Attention:
    """Keeps the keys and values of every pass, with their gradients."""

    def __init__(self, sizes: Architecture) -> None:
        self._sizes = sizes
        self._entries: dict[int, list[Tensor]] = defaultdict(list)
        self._positions: list[Tensor] = []

    def prepare(self, positions: Tensor, sees: Tensor) -> None:
        """sees [the next pass's rows, those of all passes]"""
        self._positions.append(positions)
        self._sees, self._ages = sees, positions[:, None] - torch.cat(self._positions)

    def __call__(self, layer: int, qkv: Tensor, rotary: Tensor) -> Tensor:
        sizes = self._sizes
        split = torch.unflatten(qkv.float(), 1, (-1, sizes.head_size))
        queries, keys, values = split.split_with_sizes([sizes.heads, *[sizes.kv_heads] * 2], dim=1)
        self._entries[layer].append(torch.stack([rotate(keys, rotary), values]).transpose(1, 2))
        keys, values = torch.cat(self._entries[layer], dim=2)[:, None]
        sees = self._sees & (self._ages < window) if (window := sizes.window(layer)) else self._sees
        queries = rotate(queries, rotary).transpose(0, 1)[None]
        output = functional.scaled_dot_product_attention(
            queries, keys, values, sees, scale=sizes.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1).flatten(1)


def unroll(head: Head, text: Tensor, features: Tensor, roots: Tensor, levels: int) -> Tensor:
    """Logits [roots, levels, tokens], where level d is for the token at root + 1 + d."""
    run = _eagle3 if head.design.kind == "eagle3" else _block
    with torch.device(text.device):
        return run(head, text, features[: int(roots.max())], roots, levels)


def _eagle3(head: Head, text: Tensor, features: Tensor, roots: Tensor, levels: int) -> Tensor:
    attention, known = _Attention(head.architecture), torch.arange(len(features))
    inputs = {
        "input_ids": text[known + 1],
        "positions": known,
        "logit_rows": roots - 1,
        "features_in": features,
        "feature_ids": known + 1,
        "parent_hidden": torch.zeros(1),
    }
    attention.prepare(known, known[:, None] >= known)
    outputs, sees = [head(inputs, attention)], roots[:, None] > known
    for level in range(1, levels):
        at = (roots + level).clamp(max=len(text) - 1)
        inputs = {
            "input_ids": text[at],
            "positions": at - 1,
            "logit_rows": torch.arange(len(roots)),
            "features_in": features[:0],
            "feature_ids": torch.zeros_like(roots),
            "parent_hidden": outputs[-1]["features_out"],
        }
        sees = torch.cat([sees, torch.eye(len(roots), dtype=torch.bool)], dim=1)
        attention.prepare(at - 1, sees)
        outputs.append(head(inputs, attention))
    return torch.stack([output["logits"] for output in outputs], dim=1)


def _block(head: Head, text: Tensor, features: Tensor, roots: Tensor, levels: int) -> Tensor:
    design, known = head.design, torch.arange(len(features))
    rows = torch.arange(len(roots) * design.block_size)
    root, place = roots[rows // design.block_size], rows % design.block_size
    positions = torch.cat([known, root + place])
    inputs = {
        "input_ids": torch.cat([text[known], text[root].where(place == 0, design.mask_token)]),
        "positions": positions,
        "logit_rows": len(known) + rows,
        "features_in": features,
        "feature_ids": torch.cat([known + 1, torch.zeros_like(rows)]),
        "scored_ids": torch.cat([torch.zeros_like(known), rows + 1]),
    }
    within = (root[:, None] == root) & ((place[:, None] >= place) | (not design.causal))
    sees = torch.eye(len(positions), dtype=torch.bool)
    sees[len(known) :] = torch.cat([root[:, None] > known, within], dim=1)
    attention = _Attention(head.architecture)
    attention.prepare(positions, sees)
    logits = torch.unflatten(head(inputs, attention)["logits"], 0, (len(roots), -1))
    return logits[:, -design.levels :][:, :levels]
