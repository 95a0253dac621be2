"""Learns what a forward pass costs on this machine, from the passes that run anyway."""

from math import exp, log, pow
from typing import NamedTuple

from specc.runtime.bundle.manifest import ModelEntry

# These are standard deviations of logarithms: how far one timing strays, how far the machine's
# speed drifts between two passes, and how far the floor and the cost of a row drift apart.
_TIMING_NOISE = 0.15
_COMMON_DRIFT, _OWN_DRIFT = 0.03, 0.01
_FIRST_GUESS_OF_FREE_ROWS = 8  # At first, this many rows are taken to cost as much as the floor.
_FIRST_SPREAD, _LEAST_SPREAD, _SPREAD_RATE = 0.85, 0.2, 0.1
_NUDGE = 0.01  # The spread is moved by this much to find the slope of the cost.


class PassCosts:
    """A pass takes the 3-norm of (floor, rows * per_row) seconds: a roofline with a rounded corner.

    The floor is the time to read the weights, and per_row is the arithmetic. A Kalman filter tracks
    their logarithms, so they follow the context length and the load without a run at start-up.
    """

    def __init__(self) -> None:
        # A model that has not run counts as nearly free, or it would never get to.
        self._floor, self._per_row = 1e-9, 1e-9 / _FIRST_GUESS_OF_FREE_ROWS
        # The two variances and the covariance. As a NumPy matrix, their update would take 0.1 ms.
        self._doubt: tuple[float, float, float] | None = None

    def seconds(self, rows: float) -> float:
        return pow((self._floor * self._reading(rows)) ** 3 + (rows * self._per_row) ** 3, 1 / 3)

    def _reading(self, rows: float) -> float:
        """The weights that these rows read, as a multiple of those that one row reads."""
        return 1.0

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
            surprise = min(surprise, 3 * _TIMING_NOISE)  # A stall says little about later passes.
        self._floor *= exp(floor_gain * surprise)
        self._per_row *= exp(row_gain * surprise)


class ExpertCosts(PassCosts):
    """The costs of a mixture of experts, whose floor grows because more rows read more experts.

    Nearby tokens choose alike, so n rows reach as many experts as n ** spread rows would at random.
    The spread is learnt too, by gradient descent.
    """

    def __init__(self, expert_share: float, chosen_share: float) -> None:
        """Takes the experts' share of the weights, and the share of them that one row chooses."""
        super().__init__()
        self._spread = _FIRST_SPREAD
        self._expert_share, self._missed = expert_share, 1 - chosen_share

    def record(self, rows: int, seconds: float) -> None:
        if self._doubt is not None:
            expected = self.seconds(rows)
            self._spread += _NUDGE
            slope = log(self.seconds(rows) / expected) / _NUDGE
            surprise = min(log(seconds / expected), 3 * _TIMING_NOISE)
            spread = self._spread - _NUDGE + _SPREAD_RATE * slope * surprise
            self._spread = min(max(spread, _LEAST_SPREAD), 1.0)
        super().record(rows, seconds)

    def _reading(self, rows: float) -> float:
        unread = self._expert_share * self._missed ** (rows**self._spread)
        return float((1 - unread) / (1 - self._expert_share * self._missed))


def costs_of(model: ModelEntry) -> PassCosts:
    experts = sum(len(t.extent) for name, t in model.tensors.items() if ".experts." in name)
    if not experts:
        return PassCosts()
    weights = sum(len(t.extent) for name, t in model.tensors.items() if name != "rotary_table")
    return ExpertCosts(experts / weights, chosen_share(model))


def chosen_share(model: ModelEntry) -> float:
    return model.architecture.experts.chosen / model.architecture.experts.count


class CostShare(NamedTuple):
    """One request's part of a pass that several requests share.

    If the others' rows are known, it pays an equal part of a pass of such trees, and in full for
    what its own size adds or saves. Otherwise, all are taken to be as large as its own.
    """

    whole: PassCosts
    requests: int
    other_rows: int = 0
    least_rows: int = 1
    usual_rows: float = 0.0  # The rows of each other request, or 0 if they are not known.

    def seconds(self, rows: int) -> float:
        whole, requests, other_rows, least_rows, usual = self
        rows = rows if rows > least_rows else least_rows
        if not usual:
            return whole.seconds(other_rows + requests * rows) / requests
        batch = other_rows + requests * usual
        return whole.seconds(batch - usual + rows) - whole.seconds(batch) * (1 - 1 / requests)
