"""Allocates the pages of a model's KV cache, and finds full ones again by their hash."""

import heapq
from collections import Counter, OrderedDict

from specc.runtime.bundle.contract import RecurrentRoom
from specc.runtime.execution.disk.cache import DiskPages
from specc.runtime.limits import MAX_SEQUENCES


class PagePool:
    """A page is free, in use by one sequence or more, or cached: hashed, and kept for reuse.

    A model's pool has the full-attention pages, and holds what its other cache groups draw on.
    """

    def __init__(
        self,
        pages: int,
        max_cached: int = 0,
        window: int = 0,
        recurrent: bool = False,
        max_sequences: int = MAX_SEQUENCES,
        features: bool = False,
    ) -> None:
        """If `max_cached` is 0, no page is ever shared."""
        self.pages = pages
        self.window = window
        self.window_pool = PagePool(pages, max_cached) if window else None
        self.state_pools = StatePools(pages, max_cached > 0) if recurrent else None
        self.max_sequences: int = self.state_pools.own.pages if self.state_pools else max_sequences
        self.features = features  # Whether the engine keeps features for draft heads.
        self.peak = 0  # The most pages that were ever in use or cached.
        self.by_hash: dict[bytes, int] = {}
        self.disk: DiskPages | None = None  # If set, its cached pages are also kept there.
        self._max_cached = max_cached
        self._free = list(range(pages))
        self._ref_counts: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._ref_counts)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        """Takes the lowest free page, so that memory which was never needed is never touched."""
        if not self._free:
            self._evict()
        page = heapq.heappop(self._free)
        self._ref_counts[page] = 1
        self.peak = max(self.peak, self.pages - self.free)
        return page

    def acquire(self, page_hash: bytes) -> int:
        """Takes a share of the page with this hash, which must not be written to."""
        self._cached.pop(page := self.by_hash[page_hash], None)
        self._ref_counts[page] += 1
        return page

    def register(self, page: int, page_hash: bytes) -> None:
        """Lets others find a full page. It replaces an unused copy, as a partial match leaves."""
        self.forget(page_hash)
        if self._max_cached and page_hash not in self.by_hash:
            self.by_hash[page_hash], self._hashes[page] = page, page_hash

    def release(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page] > 0:
            return
        del self._ref_counts[page]
        if page not in self._hashes:
            heapq.heappush(self._free, page)
            return
        self._cached[page] = None
        if self.cached > self._max_cached:
            self._evict()

    def forget(self, page_hash: bytes) -> None:
        """Frees the page with this hash, unless it is in use."""
        if (page := self.by_hash.get(page_hash, -1)) in self._cached:
            self._cached.move_to_end(page, last=False)
            self._evict()

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        del self.by_hash[self._hashes.pop(page)]
        heapq.heappush(self._free, page)


class StatePools:
    """The state slots and tail entries of recurrent layers, which are handed out like pages."""

    def __init__(self, pages: int, shares: bool) -> None:
        room = RecurrentRoom.beside(pages)
        self.shares = shares
        self.own = PagePool(room.sequences)  # These slots come before the snapshots'.
        self.snapshots = PagePool(room.snapshots, max_cached=room.snapshots)
        self.tail = PagePool(room.tail_entries)
        self.lent_entries = room.tail_entries // room.sequences
