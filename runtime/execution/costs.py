"""What a pass costs on this machine, learnt from the passes that run anyway."""

from collections.abc import Callable
from functools import cache
from math import cbrt, exp, log
from typing import NamedTuple

from specc.runtime.bundle.manifest import ModelEntry

# In log space, so each is a ratio: how far one timing strays, how far the whole machine's speed
# drifts between two passes, and how far the two costs drift apart.
_TIMING_NOISE = 0.15
_COMMON_DRIFT, _OWN_DRIFT = 0.03, 0.01
_FIRST_GUESS_OF_FREE_ROWS = 8
_EXPERT_SPREAD = 0.7  # n nearby tokens choose as many experts as n to this power would at random


class PassCosts:
    """A pass takes the 3-norm of (floor, rows * per_row) seconds: a roofline with a rounded corner.

    The floor is the time to read the weights, and per_row is the arithmetic. A Kalman filter tracks
    their logarithms, so they follow the context length and the load, and nothing is calibrated.

    With experts, more rows read more weights. `reading` says how many times one row's they read.
    """

    def __init__(self, reading: Callable[[int], float] = lambda rows: 1.0) -> None:
        self._reading = cache(reading)
        # A model that has not run counts as nearly free, or it would never get to.
        self._floor, self._per_row = 1e-9, 1e-9 / _FIRST_GUESS_OF_FREE_ROWS
        # The variance of each, and their covariance. NumPy would take 0.1 ms to update them.
        self._doubt: tuple[float, float, float] | None = None

    def seconds(self, rows: int) -> float:
        return cbrt((self._floor * self._reading(rows)) ** 3 + (rows * self._per_row) ** 3)

    def record(self, rows: int, seconds: float) -> None:
        expected = self.seconds(rows)
        surprise = log(seconds / expected)
        if self._doubt is None:
            self._doubt, floor_gain, row_gain = (0.5**2, 0.5**2, 0), 1.0, 1.0
        else:
            of_floor, of_row, of_both = self._doubt
            share = (self._floor * self._reading(rows) / expected) ** 3
            floor_spread = of_floor * share + of_both * (1 - share)
            row_spread = of_both * share + of_row * (1 - share)
            variance = floor_spread * share + row_spread * (1 - share) + _TIMING_NOISE**2
            floor_gain, row_gain = floor_spread / variance, row_spread / variance
            self._doubt = (
                of_floor - floor_gain * floor_spread + _COMMON_DRIFT**2 + _OWN_DRIFT**2,
                of_row - row_gain * row_spread + _COMMON_DRIFT**2 + _OWN_DRIFT**2,
                of_both - floor_gain * row_spread + _COMMON_DRIFT**2,
            )
            surprise = min(surprise, 3 * _TIMING_NOISE)  # a stall says little about the next
        self._floor *= exp(floor_gain * surprise)
        self._per_row *= exp(row_gain * surprise)


def costs_of(model: ModelEntry) -> PassCosts:
    experts = sum(len(t.extent) for name, t in model.tensors.items() if ".experts." in name)
    if not experts:
        return PassCosts()
    others = sum(len(t.extent) for name, t in model.tensors.items() if name != "rotary_table")
    missed = 1 - model.architecture["experts_per_token"] / model.architecture["experts"]

    def bytes_read(rows: int) -> float:
        return float(others - experts * missed ** (rows**_EXPERT_SPREAD))

    return PassCosts(lambda rows: bytes_read(rows) / bytes_read(1))


class CostShare(NamedTuple):
    """One request's part of a pass to which several bring the same number of rows."""

    whole: PassCosts
    requests: int
    other_rows: int = 0

    def seconds(self, rows: int) -> float:
        return self.whole.seconds(self.other_rows + self.requests * rows) / self.requests
