"""What a pass costs on this machine, learnt from the passes that run anyway."""

from math import cbrt, exp, log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# In log space, so each is a ratio: how far one timing strays, how far the whole machine's speed
# drifts between two passes, and how far the two costs drift apart.
_TIMING_NOISE = 0.15
_DRIFT = np.full((2, 2), 0.03**2) + np.eye(2) * 0.01**2
_FIRST_GUESS_OF_FREE_ROWS = 8


class PassCosts:
    """A pass takes the 3-norm of (floor, rows * per_row) seconds: a roofline with a rounded corner.

    The floor is the time to read the weights, and per_row is the arithmetic. A Kalman filter tracks
    their logarithms, so they follow the context length and the load, and nothing is calibrated.
    """

    def __init__(self) -> None:
        # A model that has not run counts as nearly free, or it would never get to.
        self._floor, self._per_row = 1e-9, 1e-9 / _FIRST_GUESS_OF_FREE_ROWS
        self._covariance: NDArray[np.float64] | None = None

    def seconds(self, rows: int) -> float:
        return cbrt(self._floor**3 + (rows * self._per_row) ** 3)

    def record(self, rows: int, seconds: float) -> None:
        expected = self.seconds(rows)
        surprise = log(seconds / expected)
        if self._covariance is None:
            self._covariance = np.eye(2) * 0.5**2
            change = np.full(2, surprise)
        else:
            floor_share = (self._floor / expected) ** 3
            slope = np.array([floor_share, 1 - floor_share])
            spread = self._covariance @ slope
            gain = spread / (slope @ spread + _TIMING_NOISE**2)
            self._covariance += _DRIFT - gain[:, None] * spread
            change = gain * min(surprise, 3 * _TIMING_NOISE)  # a stall says little about the next
        floor_change, row_change = change.tolist()
        self._floor *= exp(floor_change)
        self._per_row *= exp(row_change)


class CostShare(NamedTuple):
    """One request's part of a pass to which several bring the same number of rows."""

    whole: PassCosts
    requests: int
    other_rows: int = 0

    def seconds(self, rows: int) -> float:
        return self.whole.seconds(self.other_rows + self.requests * rows) / self.requests
