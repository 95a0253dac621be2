"""The books of the paged KV cache. The engine holds the memory that they describe."""

import heapq
from collections.abc import Sequence

from specc.runtime.engines.contract import PAGE_SIZE, Segment
from specc.runtime.errors import SpeccError
from specc.runtime.options import MAX_TREE_NODES
from specc.runtime.tree import NO_PARENT


def pages_for(entries: int) -> int:
    return -(-entries // PAGE_SIZE)


def pool_pages(context_length: int) -> int:
    """Room for one full context, and the largest tree after it."""
    return pages_for(context_length + MAX_TREE_NODES)


class PagePool:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self.peak = 0  # the most that were ever in use
        self._free = list(range(pages))

    @property
    def in_use(self) -> int:
        return self.pages - len(self._free)

    def take(self) -> int:
        """The lowest free page, so that memory which was never needed is never touched."""
        if not self._free:
            raise SpeccError("the cache is full; finish or close this model's other streams")
        self.peak = max(self.peak, self.in_use + 1)
        return heapq.heappop(self._free)

    def give_back(self, page: int) -> None:
        heapq.heappush(self._free, page)


class CachedText:
    """One sequence in one model's cache: a committed prefix, then a tail of tree nodes."""

    def __init__(self, pool: PagePool) -> None:
        self.prefix_len = 0
        self._pool = pool
        self._pages: list[int] = []
        self._tail: list[int] = []  # for each tail entry, the entries that it sees, as bits
        self._moves: list[tuple[int, int]] = []

    @property
    def tail_len(self) -> int:
        return len(self._tail)

    def extend(self, tokens: Sequence[int], parents: Sequence[int], scored: int) -> Segment:
        """Appends nodes to the tail, and returns the rows that the engine must run next.

        A parent is an earlier entry of the tail, or NO_PARENT for the end of the prefix.
        The last `scored` rows get logits.
        """
        first = len(self._tail)
        start, end = self.prefix_len + first, self.prefix_len + first + len(tokens)
        while len(self._pages) < pages_for(end):
            self._pages.append(self._pool.take())
        for entry, parent in enumerate(parents, first):
            self._tail.append(1 << entry | (0 if parent == NO_PARENT else self._tail[parent]))
        masks, moves, self._moves = self._tail[first:], self._moves, []
        return Segment(
            tokens=tokens,
            positions=[self.prefix_len + mask.bit_count() - 1 for mask in masks],
            slots=[self._slot(entry) for entry in range(start, end)],
            masks=masks,
            prefix_len=self.prefix_len,
            pages=tuple(self._pages),
            moves=moves,
            scored=scored,
        )

    def extend_chain(self, tokens: Sequence[int], scored: int) -> Segment:
        """Like `extend`, for certain tokens: they join the prefix at once."""
        segment = self.extend(tokens, range(NO_PARENT, len(tokens) - 1), scored)
        self.commit(range(len(tokens)))
        return segment

    def commit(self, path: Sequence[int]) -> None:
        """Moves these tail entries down next to the prefix, and forgets the rest of the tail.

        The moves ride on the next call, so the tail's pages are kept until `close`.
        """
        for place, entry in enumerate(path):
            if entry != place:
                source, destination = self.prefix_len + entry, self.prefix_len + place
                self._moves.append((self._slot(source), self._slot(destination)))
        self.prefix_len += len(path)
        self._tail = []

    def close(self) -> None:
        while self._pages:
            self._pool.give_back(self._pages.pop())
        self.prefix_len, self._tail, self._moves = 0, [], []

    def _slot(self, entry: int) -> int:
        page, offset = divmod(entry, PAGE_SIZE)
        return self._pages[page] * PAGE_SIZE + offset
