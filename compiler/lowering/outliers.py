"""Keeps an output head's few huge inputs out of int8 (as in LLM.int8(), Dettmers et al., 2022).

Some of GPT-2's are 500 times the typical one. Each multiplies its weights' rounding error, and
leaves the inputs that share its scale no precision at all.
"""

import torch
from torch import Tensor

from specc.compiler.lowering.packing import GROUP

# This is the relative rounding error when two int8 values are multiplied.
_RELATIVE_ERROR = 1 / 78
# Each is well below the KL divergence that layers of that type cause themselves.
_TOLERATED_DIVERGENCE = {"int8": 0.001, "int4": 0.01, "fp8": 0.01}


def find_outliers(inputs: Tensor, weight: Tensor, layers_type: str) -> list[int]:
    """Returns the head's input channels that must stay in fp32. Most models have none."""
    squares = inputs.square().mean(0)
    columns = torch.linalg.vector_norm(weight, dim=0).square() / len(weight)
    # A column's error follows the size of its whole group, with which it shares a scale.
    groups = torch.cat([group.mean().expand(len(group)) for group in columns.split(GROUP)])
    divergences = squares * groups * _RELATIVE_ERROR**2 / 2  # KL is half a logit's variance.
    worst = divergences.topk(min(GROUP, len(divergences) // 8))
    total = divergences.sum()
    if total > _TOLERATED_DIVERGENCE[layers_type] and worst.values.sum() > total / 2:
        return sorted(worst.indices.tolist())
    return []
