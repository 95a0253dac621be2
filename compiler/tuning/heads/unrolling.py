"""Runs a head from many roots of one text at once, as it would draft the true next tokens."""

from collections import defaultdict

import torch
from torch import Tensor

from specc.models.heads import Head
from specc.models.layer_specs import AttentionSpec
from specc.models.operators import Operators, attend, rotated_heads


class _TrainingOperators(Operators):
    """Its KV cache is a list of every pass's keys and values, so that gradients reach them."""

    def __init__(self) -> None:
        super().__init__()
        self._entries: dict[int, list[Tensor]] = defaultdict(list)
        self._positions: list[Tensor] = []

    def prepare(self, positions: Tensor, sees: Tensor, ahead: Tensor | None = None) -> None:
        """Sets the next pass's mask, which has a column for each row of all passes so far.

        `ahead` is the mask of a bidirectional layer.
        """
        self._ahead = sees if ahead is None else ahead
        self._positions.append(positions)
        self._sees, self._ages = sees, positions[:, None] - torch.cat(self._positions)

    def attention(
        self, qkv: Tensor, rotary: Tensor, spec: AttentionSpec, sinks: Tensor | None
    ) -> Tensor:
        queries, keys, values = rotated_heads(qkv, rotary, spec)
        entries = self._entries[spec.cache_layer]
        entries.append(torch.stack([keys, values], dim=1))
        sees = self._ahead if spec.bidirectional else self._sees
        mask = sees & (self._ages < spec.window) if spec.window else sees
        return attend(queries, torch.cat(entries), mask, spec, sinks).flatten(1)


def unroll(head: Head, text: Tensor, features: Tensor, roots: Tensor, levels: int) -> Tensor:
    """Returns logits [roots, levels, tokens], where level d is for the token at root + 1 + d."""
    run = _eagle3 if head.design.kind == "eagle3" else _block
    with torch.device(text.device):
        return run(head, text, features[: int(roots.max())], roots, levels)


def _eagle3(head: Head, text: Tensor, features: Tensor, roots: Tensor, levels: int) -> Tensor:
    ops, known = _TrainingOperators(), torch.arange(len(features))
    inputs = {
        "input_ids": text[known + 1],
        "positions": known,
        "logit_rows": roots - 1,
        "features_in": features,
        "feature_ids": known + 1,
        "parent_hidden": torch.zeros(1),
    }
    ops.prepare(known, known[:, None] >= known)
    outputs, sees = [head(inputs, ops)], roots[:, None] > known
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
        ops.prepare(at - 1, sees)
        outputs.append(head(inputs, ops))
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
    ahead = torch.eye(len(positions), dtype=torch.bool)
    ahead[len(known) :] = torch.cat([root[:, None] > known, root[:, None] == root], dim=1)
    ops = _TrainingOperators()
    ops.prepare(positions, ahead.tril() if design.causal else ahead, ahead)
    logits = torch.unflatten(head(inputs, ops)["logits"], 0, (len(roots), -1))
    return logits[:, -design.levels :][:, :levels]
