"""Fits 4-bit *grids* to weights. A grid is 16 even levels, which a short run of inputs shares."""

import torch
from torch import Tensor

TOP_LEVEL = 15
_SPREADS = (14.5, 15.25, 16.0, 16.75, 17.5)  # A run's range is tried at each of these many steps.
_SAMPLED_ROWS = 64


def fitted_grids(runs: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each run's step and its middle, with the least weighted squared error."""
    lowest, highest = runs.aminmax(dim=-1, keepdim=True)
    lowest = lowest.clamp(max=0)  # A stored grid cannot start above 0.
    shares = importance / importance.sum(-1, keepdim=True)
    mean = (runs * shares).sum(-1, keepdim=True)
    weighted = (runs - mean) * shares
    steps, middles = (highest - lowest) / TOP_LEVEL, (highest + lowest) / 2
    centred = (runs - middles) / torch.where(steps > 0, steps, 1)
    most_explained = torch.zeros_like(steps)
    for spread in _SPREADS:
        levels = (centred * (spread / TOP_LEVEL)).add_(TOP_LEVEL / 2).round_().clamp_(0, TOP_LEVEL)
        overlap = torch.linalg.vecdot(levels, weighted).unsqueeze(-1)
        shared = levels * shares
        usual = shared.sum(-1, keepdim=True)
        step = overlap / (torch.linalg.vecdot(shared, levels).unsqueeze(-1) - usual**2 + 1e-4)
        better = overlap * step > most_explained
        steps = torch.where(better, step, steps)
        middles = torch.where(better, mean + step * (TOP_LEVEL / 2 - usual), middles)
        most_explained = torch.where(better, overlap * step, most_explained)
    return steps, middles


def own_grids(runs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Finds the grids that weights were rounded to before. The last result says where one holds."""
    ordered = runs.sort().values
    lowest, width = ordered[..., :1], ordered[..., -1:] - ordered[..., :1]
    gaps = ordered.diff()
    least_gap = torch.where(gaps > width / 100, gaps, width).amin(-1, keepdim=True)
    count = (width / least_gap).nan_to_num(0).round()
    steps = width / count.clamp(min=1)
    levels = (runs - lowest) / torch.where(steps > 0, steps, 1)
    holds = ((levels - levels.round()).abs().amax(-1, keepdim=True) < 0.05) & (count <= TOP_LEVEL)
    below = (lowest / steps).nan_to_num(0, 0, 0).ceil().clamp(min=0)  # It must start at 0 or below.
    holds &= (count > 0) & (count + below <= TOP_LEVEL) | (runs == 0).all(-1, keepdim=True)
    return steps, lowest + steps * (TOP_LEVEL / 2 - below), holds


def is_on_grids(matrix: Tensor, run: int) -> bool:
    """Whether a matrix was rounded to 4 bits before, in runs of a multiple of this many inputs."""
    rows = matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)]
    if rows.shape[1] % run:
        return False
    # A rare run has no two neighbouring levels, which hides its step.
    return bool(own_grids(rows.reshape(-1, run))[2].float().mean() > 0.97)
