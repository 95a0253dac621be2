"""The books of the paged KV cache. The engine holds the memory that they describe."""

import hashlib
from array import array
from collections.abc import Sequence

from specc.runtime.engines.base import Segment
from specc.runtime.execution.pages import PagePool
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import pages_for

NO_PARENT = -1


class CachedText:
    """One sequence in one model's cache: a committed prefix, then a tail of tree nodes."""

    def __init__(self, pool: PagePool) -> None:
        self.prefix_len = 0
        self._pool = pool
        self._pages: list[int] = []
        self._names: list[bytes] = []  # of the first pages, which are full and will not change
        self._tail: list[int] = []  # for each tail entry, the entries that it sees, as bits
        self._moves: list[tuple[int, int]] = []

    @property
    def tail_len(self) -> int:
        return len(self._tail)

    def adopt(self, text: Sequence[int]) -> None:
        """Starts with the pages that already hold the start of `text`, short of its last token."""
        while self.prefix_len + PAGE_SIZE < len(text):
            name = self._next_name(text)
            if (page := self._pool.share(name)) is None:
                return
            self._pages.append(page)
            self._names.append(name)
            self.prefix_len += PAGE_SIZE

    def publish(self, text: Sequence[int]) -> None:
        """Offers the prefix's full pages to others. Call it right after the engine has run it."""
        for page in self._pages[len(self._names) : self.prefix_len // PAGE_SIZE]:
            self._names.append(self._next_name(text))
            self._pool.publish(page, self._names[-1])

    def reserve(self, entries: int, spare_pages: int = 0) -> bool:
        """Takes the pages for this many entries in all, if the pool can spare them."""
        missing = pages_for(entries) - len(self._pages)
        if missing > self._pool.available - spare_pages:
            return False
        self._pages += [self._pool.take() for _ in range(missing)]
        return True

    def extend(self, tokens: Sequence[int], parents: Sequence[int], scored: int) -> Segment:
        """Appends nodes to the tail, and returns the rows that the engine must run next.

        A parent is an earlier entry of the tail, or NO_PARENT for the end of the prefix.
        The last `scored` rows get logits.
        """
        first = len(self._tail)
        start, end = self.prefix_len + first, self.prefix_len + first + len(tokens)
        if not self.reserve(end):
            raise RuntimeError("the cache is full, and these rows had no pages reserved")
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
        while self._pages:  # the last first, so that a cached text is evicted from its end
            self._pool.give_back(self._pages.pop())
        self.prefix_len, self._names, self._tail, self._moves = 0, [], [], []

    def _next_name(self, text: Sequence[int]) -> bytes:
        """It stands for all the text up to the page's end. No prompt can forge another's."""
        start = len(self._names) * PAGE_SIZE
        before = self._names[-1] if self._names else b""
        tokens = array("i", text[start : start + PAGE_SIZE])
        return hashlib.blake2b(before + tokens.tobytes(), digest_size=32).digest()

    def _slot(self, entry: int) -> int:
        page, offset = divmod(entry, PAGE_SIZE)
        return self._pages[page] * PAGE_SIZE + offset
