"""Who holds each page of a model's cache, and which full pages can be found again by name."""

import heapq
from collections import Counter, OrderedDict


class PagePool:
    """A page is free, in use by one text or more, or cached: named, and kept for a later text."""

    def __init__(self, pages: int, max_cached: int = 0) -> None:
        """With `max_cached` 0, no page is ever shared."""
        self.pages = pages
        self.peak = 0  # the most that were ever in use or cached
        self._max_cached = max_cached
        self._free = list(range(pages))
        self._holders: Counter[int] = Counter()
        self._cached: OrderedDict[int, None] = OrderedDict()  # the longest unused first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.free + self.cached

    def take(self) -> int:
        """The lowest free page, so that memory which was never needed is never touched."""
        if not self._free:
            self._evict()
        page = heapq.heappop(self._free)
        self._holders[page] = 1
        self.peak = max(self.peak, self.pages - self.free)
        return page

    def share(self, name: bytes) -> int | None:
        """The page of this name, if there is one. It must not be written to."""
        if (page := self._by_name.get(name)) is not None:
            self._cached.pop(page, None)
            self._holders[page] += 1
        return page

    def publish(self, page: int, name: bytes) -> None:
        if self._max_cached and name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def give_back(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page] > 0:
            return
        del self._holders[page]
        if page not in self._names:
            heapq.heappush(self._free, page)
            return
        self._cached[page] = None
        if self.cached > self._max_cached:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._cached.popitem(last=False)
        del self._by_name[self._names.pop(page)]
        heapq.heappush(self._free, page)
