"""One sequence's block table for the layers with a sliding window, whose old pages are freed.

Each of its pages shadows one page in the sequence's own table, and is shared only where that one
is. So its pool, which is as large, never runs out first, and the scheduler need not know of it.
"""

from collections.abc import Sequence
from dataclasses import replace

from specc.runtime.engines.base import Segment
from specc.runtime.execution.pages import PagePool
from specc.runtime.limits import PAGE_SIZE

_TILE_PAGES = 2  # the CUDA kernel reads them together


class WindowTable:
    def __init__(self, pool: PagePool, window: int) -> None:
        self._pool = pool
        self._window = window
        self._first = 0  # the pages before it have been freed
        self._pages: list[int] = []  # from there on

    def match(self, table: Sequence[int], hashes: Sequence[bytes]) -> int:
        """Takes the longest start of these cached pages whose window is cached too."""
        keys, run, matched = list(map(_key, table, hashes)), 0, 0
        for count, key in enumerate(keys, 1):
            run = run + 1 if self._pool.holds(key) else 0
            if run >= count - self._first_needed(count * PAGE_SIZE):
                matched = count
        self._first = self._first_needed(matched * PAGE_SIZE)
        found = map(self._pool.acquire, keys[self._first : matched])
        self._pages = [page for page in found if page is not None]
        return matched

    def shadow(self, segment: Segment, last_entry: int) -> Segment:
        """The segment in these pages. `last_entry` is the furthest that it reaches."""
        while self._first + len(self._pages) <= last_entry // PAGE_SIZE:
            self._pages.append(self._pool.allocate())
        own = dict(zip(segment.pages[self._first :], self._pages, strict=False))

        def moved(slot: int) -> int:
            return own[slot // PAGE_SIZE] * PAGE_SIZE + slot % PAGE_SIZE

        # A back end may read what it then masks, so a full page stands in for the freed ones.
        return replace(
            segment,
            slots=list(map(moved, segment.slots)),
            pages=self._pages[:1] * self._first + self._pages,
            moves=[(moved(source), moved(destination)) for source, destination in segment.moves],
        )

    def register(self, index: int, page: int, page_hash: bytes) -> None:
        self._pool.register(self._pages[index - self._first], _key(page, page_hash))

    def slide(self, prefix_len: int) -> None:
        """Call it when no move is pending."""
        while self._first < self._first_needed(prefix_len):
            self._pool.release(self._pages.pop(0))
            self._first += 1

    def trim(self, pages: int) -> None:
        while self._pages and self._first + len(self._pages) > pages:
            self._pool.release(self._pages.pop())
        self._first = min(self._first, pages)

    def _first_needed(self, prefix_len: int) -> int:
        oldest = max(prefix_len - self._window - PAGE_SIZE, 0) // PAGE_SIZE
        return oldest - oldest % _TILE_PAGES


def _key(page: int, page_hash: bytes) -> bytes:
    return page_hash + page.to_bytes(4, "little")
