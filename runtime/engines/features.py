"""The target's features for every cached token: a state of its engine, which draft heads borrow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from specc.runtime.bundle.contract import FEATURE_PAGES, Contract
from specc.runtime.limits import PAGE_SIZE


class FeaturePages(NamedTuple):
    """Features lie in the slots of the full-attention pages, in the engine's own memory."""

    array: Any  # It holds float32, and is a NumPy array or a tensor. `torch.as_tensor` accepts it.
    address: int
    shape: tuple[int, int, int]  # These are the slots, the feature layers and the hidden size.

    def store(self, moves: np.ndarray, slots: np.ndarray, features: Any) -> None:
        """Applies a call's moves, and then writes its `features_out`."""
        for source, destination in moves.tolist():
            self.array[destination] = self.array[source]
        self.array[slots] = features.reshape(-1, *self.shape[1:])

    def read(self, slots: Sequence[int] | np.ndarray, places: Sequence[int]) -> Any:
        """Returns a row for each slot. `places` picks which layers' features it joins."""
        parts = self.array[np.array(slots, np.int64)[:, None], np.array(places)]
        return parts.reshape(len(slots), len(places) * self.shape[2])


def feature_shape(contract: Contract, hidden_size: int, pages: int) -> tuple[int, int, int] | None:
    """Returns the shape of a model's feature pages, if any. A spare last slot takes padding."""
    if (spec := contract.host_states.get(FEATURE_PAGES)) is None:
        return None
    return pages * PAGE_SIZE + 1, int(spec.shape[-1]) // hidden_size, hidden_size
