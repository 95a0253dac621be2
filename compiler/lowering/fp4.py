"""MXFP4: four-bit floats, of which each block shares a power of two as its scale.

specc keeps such weights as they are, and rounds no others to them.
"""

import torch
from torch import Tensor

from specc.models.quantised import BLOCK, FP4_VALUES

_VALUES = torch.tensor(FP4_VALUES)
_BORDERS = (_VALUES[1:8] + _VALUES[:7]) / 2
_LEAST_EXPONENT = -23  # Half of this scale is still a number in fp16.
_SAMPLED_ROWS = 64


def fp4_codes(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each weight's place in `FP4_VALUES`, and each block's scale."""
    sizes = blocks.abs()
    exponents = torch.frexp(sizes.amax(-1, keepdim=True)).exponent - 3  # The largest is 4 or 6.
    scales = exponents.clamp(min=_LEAST_EXPONENT).float().exp2()
    places = torch.bucketize(sizes.div_(scales), _BORDERS, out_int32=True)
    return places + 8 * (blocks < 0), scales


def is_fp4(matrix: Tensor) -> bool:
    """Whether a matrix was rounded to MXFP4 before. A block that is too small for fp16 may miss."""
    if matrix.shape[1] % BLOCK:
        return False
    blocks = matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)].reshape(-1, BLOCK)
    codes, scales = fp4_codes(blocks)
    return bool(((_VALUES[codes] * scales - blocks).abs() <= 2.0**_LEAST_EXPONENT).all())
