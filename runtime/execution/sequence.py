"""One sequence's block table in the paged KV cache. The engine holds the memory itself."""

import hashlib
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from specc.runtime.engines.base import Segment
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.scope import UNSALTED, Scope
from specc.runtime.execution.states import StateTable
from specc.runtime.execution.windows import WindowTable
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import pages_for

NO_PARENT = -1
_DIGEST_BYTES = 32


class KvSequence:
    """One sequence in one model's cache: a committed prefix, then a tail of tree nodes."""

    def __init__(self, pool: PagePool, scope: Scope = UNSALTED, extra_key: int = 0) -> None:
        """`extra_key` stands for whatever its entries depend on besides their tokens."""
        self.prefix_len = 0
        self._pool = pool
        self._scope = scope
        self._first_digest = extra_key.to_bytes(_DIGEST_BYTES, "little")
        self._block_table: list[int] = []
        self._hashes: list[bytes] = []  # of the first pages, which are full and will not change
        self._tail: list[int] = []  # for each tail entry, the entries that it sees, as bits
        self._moves: list[tuple[int, int]] = []
        self._window = pool.window_pool and WindowTable(pool.window_pool, pool.window)
        self._states = pool.state_pools and StateTable(pool.state_pools)
        self._last_path = 0  # the tail entries that the last commit kept, as bits

    @property
    def tail_len(self) -> int:
        return len(self._tail)

    @property
    def pages(self) -> int:
        return len(self._block_table)

    @property
    def block_table(self) -> Sequence[int]:
        return tuple(self._block_table)

    def match_prefix(self, tokens: Sequence[int]) -> None:
        """Starts with the cached pages of the longest prefix, short of the last token."""
        salts = deque([*self._scope.readable, self._scope.salt])
        while self.prefix_len + PAGE_SIZE < len(tokens) and self._match_page(tokens, salts):
            self.prefix_len += PAGE_SIZE
        if self._window:
            self._cut_match(self._window.match(self._block_table, self._hashes))
        elif self._states:  # no model has both
            self._cut_match(self._states.match(self._hashes, len(tokens)))

    def cache_full_pages(self, tokens: Sequence[int]) -> None:
        """Offers the prefix's full pages to others. Call it right after the engine has run it."""
        for page in self._block_table[len(self._hashes) : self.prefix_len // PAGE_SIZE]:
            self._hashes.append(self._next_digest(tokens) + self._scope.salt)
            self._pool.register(page, self._hashes[-1])
            if self._window:
                self._window.register(len(self._hashes) - 1, page, self._hashes[-1])
        if self._window:
            self._window.slide(self.prefix_len)
        if self._states:
            self._states.register(self._hashes)

    def room(self, sharers: int) -> int:
        """The nodes that its tail could have, if so many sequences shared what is free."""
        nodes = (self.pages + -(-self._pool.available // sharers)) * PAGE_SIZE - self.prefix_len
        return min(nodes, self._states.room(sharers)) if self._states else nodes

    def reserve(self, entries: int, spare_pages: int = 0, nodes: int = 0) -> bool:
        """Takes the room for this many entries in all, if the pool can spare it.

        `nodes` of them are uncertain, which matters to recurrent layers.
        """
        missing = pages_for(entries) - len(self._block_table)
        if missing > self._pool.available - spare_pages:
            return False
        if self._states and not self._states.reserve(nodes):
            return False
        self._block_table += [self._pool.allocate() for _ in range(missing)]
        return True

    def trim(self, entries: int) -> None:
        """Gives back the pages past this many entries, but for those that a move still reads."""
        sources = {source // PAGE_SIZE for source, _ in self._moves}
        while self.pages > pages_for(entries) and self._block_table[-1] not in sources:
            self._pool.release(self._block_table.pop())
        if self._window:
            self._window.trim(self.pages)

    def extend(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        scored: int,
        certain: int = 0,
        draws: bytes = b"",
    ) -> Segment:
        """Appends nodes to the tail, and returns the rows that the engine must run next.

        A parent is an earlier entry of the tail, or NO_PARENT for the end of the prefix.
        The last `scored` rows get logits. A tail may start with `certain` rows in a chain, which
        the commit must keep.
        """
        first = len(self._tail)
        start, end = self.prefix_len + first, self.prefix_len + first + len(tokens)
        if not self.reserve(end):
            raise RuntimeError("the cache is full, and these rows had no pages reserved")
        for entry, parent in enumerate(parents, first):
            self._tail.append(1 << entry | (0 if parent == NO_PARENT else self._tail[parent]))
        masks, moves, self._moves = self._tail[first:], self._moves, []
        segment = Segment(
            tokens=tokens,
            positions=[self.prefix_len + mask.bit_count() - 1 for mask in masks],
            slots=[self._slot(entry) for entry in range(start, end)],
            masks=masks,
            prefix_len=self.prefix_len,
            pages=self.block_table,
            moves=moves,
            scored=scored,
            updates=self._states.extend(parents, certain) if self._states else (),
            draws=draws,
        )
        return self._with_window(segment, end - 1)

    def peek(self, tokens: Sequence[int]) -> Segment:
        """Scored rows for another model that only reads this cache. Each sees the whole prefix."""
        mask = self._last_path if self._moves else 1  # the path has not moved down yet
        start, rows = self.prefix_len - mask.bit_count(), len(tokens)
        segment = Segment(
            tokens=tokens,
            positions=[self.prefix_len] * rows,
            slots=[self._slot(start)] * rows,
            masks=[mask] * rows,
            prefix_len=start,
            pages=self.block_table,
            moves=(),
            scored=rows,
        )
        return self._with_window(segment, start)

    def extend_chain(self, tokens: Sequence[int], scored: int) -> Segment:
        """Like `extend`, for certain tokens: they join the prefix at once."""
        segment = self.extend(tokens, range(NO_PARENT, len(tokens) - 1), scored, len(tokens))
        self.commit(range(len(tokens)))
        return segment

    def commit(self, path: Sequence[int]) -> None:
        """Moves these tail entries down next to the prefix, and forgets the rest of the tail.

        The moves ride on the next call, so the tail's pages are kept until `trim` or `close`.
        """
        for place, entry in enumerate(path):
            if entry != place:
                source, destination = self.prefix_len + entry, self.prefix_len + place
                self._moves.append((self._slot(source), self._slot(destination)))
        self.prefix_len += len(path)
        self._tail, self._last_path = [], sum(1 << entry for entry in path)
        if self._states:
            self._states.commit(path)

    def slots(self, entries: Iterable[int]) -> list[int]:
        """Where these entries of the prefix lie until the next call, which moves some of them."""
        sources = {destination: source for source, destination in self._moves}
        return [sources.get(slot, slot) for slot in map(self._slot, entries)]

    def close(self) -> None:
        self.prefix_len, self._hashes, self._tail, self._moves = 0, [], [], []
        self.trim(0)  # the last page first, so that a prefix is evicted from its end
        if self._states and self._pool.state_pools:
            self._states.close()
            self._states = StateTable(self._pool.state_pools)

    def _match_page(self, tokens: Sequence[int], salts: deque[bytes]) -> bool:
        """The salt that had this page stays first, since it is likely to have the next too."""
        digest = self._next_digest(tokens)
        for _ in range(len(salts)):
            if (page := self._pool.acquire(page_hash := digest + salts[0])) is not None:
                self._block_table.append(page)
                self._hashes.append(page_hash)
                return True
            salts.rotate(-1)
        return False

    def _cut_match(self, pages: int) -> None:
        self.prefix_len, self._hashes = pages * PAGE_SIZE, self._hashes[:pages]
        self.trim(self.prefix_len)

    def _with_window(self, segment: Segment, last_entry: int) -> Segment:
        if not self._window:
            return segment
        return replace(segment, window=self._window.shadow(segment, last_entry))

    def _next_digest(self, tokens: Sequence[int]) -> bytes:
        """It covers all tokens up to the page's end. A page's hash is this and then a salt."""
        start = len(self._hashes) * PAGE_SIZE
        before = self._hashes[-1][:_DIGEST_BYTES] if self._hashes else self._first_digest
        page = array("i", tokens[start : start + PAGE_SIZE])
        return hashlib.blake2b(before + page.tobytes(), digest_size=_DIGEST_BYTES).digest()

    def _slot(self, entry: int) -> int:
        page, offset = divmod(entry, PAGE_SIZE)
        return self._block_table[page] * PAGE_SIZE + offset
