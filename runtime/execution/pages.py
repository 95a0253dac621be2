"""Allocates the pages of a model's KV cache, and finds full ones again by their hash."""

import heapq
from collections import Counter, OrderedDict

from specc.runtime.bundle.contract import RecurrentRoom
from specc.runtime.limits import MAX_SEQUENCES


class PagePool:
    """A page is free, in use by one sequence or more, or cached: hashed, and kept for reuse."""

    def __init__(
        self,
        pages: int,
        max_cached: int = 0,
        window: int = 0,
        recurrent: bool = False,
        max_sequences: int = MAX_SEQUENCES,
    ) -> None:
        """With `max_cached` 0, no page is ever shared. A `window` adds a pool for its layers."""
        self.pages = pages
        self.window = window
        self.window_pool = PagePool(pages, max_cached) if window else None
        self.state_pools = StatePools(pages, max_cached > 0) if recurrent else None
        self.max_sequences: int = self.state_pools.own.pages if self.state_pools else max_sequences
        self.peak = 0  # the most that were ever in use or cached
        self._max_cached = max_cached
        self._free = list(range(pages))
        self._ref_counts: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._by_hash: dict[bytes, int] = {}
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
        return self.free + self.cached

    def allocate(self) -> int:
        """The lowest free page, so that memory which was never needed is never touched."""
        if not self._free:
            self._evict()
        page = heapq.heappop(self._free)
        self._ref_counts[page] = 1
        self.peak = max(self.peak, self.pages - self.free)
        return page

    def holds(self, page_hash: bytes) -> bool:
        return page_hash in self._by_hash

    def acquire(self, page_hash: bytes) -> int | None:
        """The page with this hash, if there is one. It must not be written to."""
        if (page := self._by_hash.get(page_hash)) is not None:
            self._cached.pop(page, None)
            self._ref_counts[page] += 1
        return page

    def register(self, page: int, page_hash: bytes) -> None:
        if self._max_cached and page_hash not in self._by_hash:
            self._by_hash[page_hash], self._hashes[page] = page, page_hash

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
        if (page := self._by_hash.get(page_hash, -1)) in self._cached:
            self._cached.move_to_end(page, last=False)
            self._evict()

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        del self._by_hash[self._hashes.pop(page)]
        heapq.heappush(self._free, page)


class StatePools:
    """For recurrent layers. Their slots and entries are handed out like pages."""

    def __init__(self, pages: int, shares: bool) -> None:
        room = RecurrentRoom.beside(pages)
        self.shares = shares
        self.own = PagePool(room.sequences)  # the first slots; the snapshots follow
        self.snapshots = PagePool(room.snapshots, max_cached=room.snapshots)
        self.tail = PagePool(room.tail_entries)
