"""Hands out a GPU's seats and tenants' histories, and keeps each seat's standing orders."""

from collections import Counter
from itertools import count
from weakref import WeakKeyDictionary

import numpy as np

from specc.runtime.engines.cuda.step.records import ORDER, ORDER_BYTES
from specc.runtime.engines.cuda.step.stepper import Stepper
from specc.runtime.limits import MAX_TENANTS
from specc.runtime.speculation.drafters.suffix import SuffixIndex

NO_HISTORY = -1


class Seating:
    def __init__(self, stepper: Stepper, lends_every_page: bool) -> None:
        self.stepper = stepper
        self.lends_every_page = lends_every_page  # Windows and recurrent states need that.
        self.orders = np.zeros(stepper.seats, ORDER)
        self.order_bytes = self.orders.view(ORDER_BYTES)
        self.steps_in_flight = 0
        self._free: list[int] = [*range(stepper.seats)]
        # Each history's suffix index, the tokens that the GPU has of it, and its seated requests.
        self._indices: dict[int, SuffixIndex] = {}
        self._written: dict[int, object] = {}
        self._readers: Counter[int] = Counter()
        self._owners: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._new_owners = count(1)

    def take(self) -> int:
        seat = self._free.pop()
        self.orders[seat] = 0
        self.orders["seat"][seat], self.orders["shaped"][seat] = seat, -1
        return seat

    def leave(self, seat: int, history: int) -> None:
        self._free.append(seat)
        self._readers[history] -= 1

    def history_of(self, index: SuffixIndex | None) -> int:
        """Returns the tenant's history. There is none while all of them have other readers."""
        known = [history for history, own in self._indices.items() if own is index]
        unused = [history for history in range(MAX_TENANTS) if history not in self._indices]
        unread = [history for history in self._indices if not self._readers[history]]
        history = [*known, *unused, *unread, NO_HISTORY][0] if index else NO_HISTORY
        if index and history != NO_HISTORY:
            self._indices.pop(history, None)  # The least recently used is first.
            self._indices[history] = index
        self._readers[history] += 1
        return history

    def owner_of(self, recycling: object) -> int:
        """Returns the mark of one recycling table's entries. It spares clearing them."""
        return self._owners.setdefault(recycling, next(self._new_owners) % 2**31)

    def write_indices(self) -> None:
        for history, index in self._indices.items():
            if self._readers[history] and self._written.get(history) is not index.tokens:
                self._written[history] = index.tokens
                self.stepper.memory.write_index(history, index.tokens)
