"""Cache groups. Each manages one kind of a sequence's memory, behind one interface.

An *entry* is a token's index in a sequence's cache: first the committed prefix, then a tree's
nodes. A *slot* is where an entry lies in the engine's memory. `states.py` has the recurrent group.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from specc.runtime.engines.base import Placement
from specc.runtime.execution.disk.cache import DiskPages
from specc.runtime.execution.pages import PagePool
from specc.runtime.limits import PAGE_SIZE
from specc.runtime.options import pages_for

SegmentFields = dict[str, Any]
_TILE_PAGES = 2  # The CUDA kernel reads this many pages together.


@dataclass
class Holdings:
    """The memory that a sequence lends to a GPU, which then extends and commits by itself."""

    pages: Sequence[int] = ()
    window_pages: Sequence[int] = ()
    tail_entries: Sequence[int] | None = None  # The rest are only for recurrent layers.
    state: int = 0  # The newest state's slot, and the sequence's own.
    own_state: int = 0
    state_length: int = 0  # The tokens that the newest state has taken in.
    snapshot: int = -1  # A slot for the state after `snapshot_at` tokens.
    snapshot_at: int = -1


class Stored(NamedTuple):
    """A page or a snapshot on the disk, and the place in the engine that it is to be read into."""

    disk: DiskPages
    number: int  # The page of the text that it holds, or at whose end it was taken.
    place: int


def time_of_use(start: int, page: int) -> int:
    """A text's later pages count as a little older, so the disk evicts them before its start."""
    return start - 1000 * page


class CacheGroup:
    """By default, a group can serve any cached prefix, and needs no memory of its own."""

    def match(self, hashes: Sequence[bytes]) -> Iterable[int]:
        """Returns each number of these cached pages after which it could resume."""
        return range(len(hashes) + 1)

    def resume(self, hashes: Sequence[bytes], pages: int, tokens: int) -> None:
        """Starts a text of `tokens` tokens after the first `pages` of the matched pages."""

    def match_stored(self, hashes: Sequence[bytes], first: int) -> Iterable[int]:
        """Like `match`, for a sequence that has `first` pages, and finds the others on the disk."""
        return range(len(hashes) + 1)

    def stored(self, first: int, pages: int) -> Iterable[Stored]:
        """Returns what it must read to go on after `pages` pages, which have been reserved."""
        return ()

    def skip(self, matched: int, pages: int) -> None:
        """Goes on after `pages` of the matched pages, since all that has been read."""

    def keep(self, hashes: Sequence[bytes], first_new: int, start: int) -> None:
        """Saves its new pages to the disk, before `share`. The sequence began at time `start`."""

    def touch(self, hashes: Sequence[bytes], start: int) -> None:
        """Tells the disk that what it has resumed from is still in use."""

    def room(self, prefix_len: int, sharers: int) -> int:
        """Returns the nodes that would fit, if `sharers` sequences split the free memory."""
        return sys.maxsize

    def can_reserve(self, entries: int, nodes: int, spare_pages: int) -> bool:
        return True

    def reserve(self, entries: int, nodes: int) -> None:
        """Takes the memory for `entries` entries in all, of which `nodes` may be rejected."""

    def extend(self, entries: range, parents: Sequence[int], certain: int) -> SegmentFields:
        """Returns what the engine needs to apply the last commit, and to write these entries."""
        return {}

    def peek(self, entries: Sequence[int]) -> SegmentFields:
        """Returns what another model needs to read the cache. It changes nothing."""
        return {}

    def share(self, hashes: Sequence[bytes], first_new: int, prefix_len: int) -> None:
        """Offers its new full pages to other sequences. It is called after each pass."""

    def commit(self, prefix_len: int, path: Sequence[int]) -> None:
        """Keeps the nodes on the accepted path, and drops the others."""

    def lend(self, holdings: Holdings, entries: int, nodes: int, sharers: int) -> None:
        """Reserves as much of this as its share allows, and lists all that it then holds."""

    def follow(self, prefix_len: int, snapshot: int) -> None:
        """Learns that the GPU has committed this many tokens, and has filled a snapshot or not."""

    def trim(self, entries: int) -> None:
        """Gives back the pages that it does not need for this many entries."""

    def release(self) -> None:
        """Gives back all of its memory. The group is not used again."""


class _BlockTable(CacheGroup):
    """Keys and values in pages. A commit becomes moves, which the engine's next pass makes."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.moves: list[tuple[int, int]] = []
        self._first = 0  # The pages before this index have been freed.

    def slots(self, entries: Iterable[int]) -> list[int]:
        pages = self.pages
        return [pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE for entry in entries]

    def keep(self, hashes: Sequence[bytes], first_new: int, start: int) -> None:
        assert self.pool.disk
        for index in range(first_new, len(hashes)):
            locate = partial(self.pool.by_hash.get, self._key(hashes, index))
            self.pool.disk.save(hashes[index], time_of_use(start, index), locate)

    def touch(self, hashes: Sequence[bytes], start: int) -> None:
        assert self.pool.disk
        for index in range(self._first, len(hashes)):
            self.pool.disk.touch(hashes[index], time_of_use(start, index))

    def share(self, hashes: Sequence[bytes], first_new: int, prefix_len: int) -> None:
        for index in range(max(first_new, self._first), len(hashes)):
            self.pool.register(self.pages[index], self._key(hashes, index))

    def stored(self, first: int, pages: int) -> Iterable[Stored]:
        assert self.pool.disk
        self._grow(pages * PAGE_SIZE)
        needed = range(max(first, self._first_needed(pages * PAGE_SIZE)), pages)
        return [Stored(self.pool.disk, index, self.pages[index]) for index in needed]

    def commit(self, prefix_len: int, path: Sequence[int]) -> None:
        for place, node in enumerate(path):
            if node != place:
                source, destination = self.slots((prefix_len + node, prefix_len + place))
                self.moves.append((source, destination))

    def trim(self, entries: int) -> None:
        sources = {source // PAGE_SIZE for source, _ in self.moves}
        while len(self.pages) > pages_for(entries) and self.pages[-1] not in sources:
            self.pool.release(self.pages.pop())

    def release(self) -> None:
        for page in reversed(self.pages[self._first :]):  # Eviction then starts at the end.
            self.pool.release(page)

    def _key(self, hashes: Sequence[bytes], index: int) -> bytes:
        """Returns the hash by which its pool finds one of its pages."""
        return hashes[index]

    def _first_needed(self, prefix_len: int) -> int:
        return 0

    def _grow(self, entries: int) -> None:
        while len(self.pages) * PAGE_SIZE < entries:
            self.pages.append(self.pool.allocate())


class FullAttention(_BlockTable):
    """Keeps a page for every part of the text. Each sequence has this group."""

    def resume(self, hashes: Sequence[bytes], pages: int, tokens: int) -> None:
        self.pages = [*map(self.pool.acquire, hashes[:pages])]

    def room(self, prefix_len: int, sharers: int) -> int:
        return (len(self.pages) + -(-self.pool.available // sharers)) * PAGE_SIZE - prefix_len

    def can_reserve(self, entries: int, nodes: int, spare_pages: int) -> bool:
        return entries <= (len(self.pages) + self.pool.available - spare_pages) * PAGE_SIZE

    def reserve(self, entries: int, nodes: int) -> None:
        self._grow(entries)

    def lend(self, holdings: Holdings, entries: int, nodes: int, sharers: int) -> None:
        self._grow(min(entries, self.room(0, sharers)))
        holdings.pages = self.pages

    def extend(self, entries: range, parents: Sequence[int], certain: int) -> SegmentFields:
        moves, self.moves = self.moves, []
        return {"slots": self.slots(entries), "pages": tuple(self.pages), "moves": moves}

    def peek(self, entries: Sequence[int]) -> SegmentFields:
        return {"slots": self.slots(entries), "pages": tuple(self.pages), "moves": ()}


class SlidingWindow(_BlockTable):
    """Frees each page once the window has passed it.

    Each of its pages is paired with a full-attention page, and is shared only together with that
    one. Its pool is as large as theirs, so it never runs out first, and nothing is reserved.
    """

    def __init__(self, pool: PagePool, window: int, full: FullAttention) -> None:
        super().__init__(pool)
        self._window = window
        self._full = full

    def match(self, hashes: Sequence[bytes]) -> Iterable[int]:
        last_missing = 0
        for count, page_hash in enumerate(hashes, 1):
            if _paired(page_hash, self._full.pool.by_hash[page_hash]) not in self.pool.by_hash:
                last_missing = count
            elif last_missing <= self._first_needed(count * PAGE_SIZE):
                yield count

    def resume(self, hashes: Sequence[bytes], pages: int, tokens: int) -> None:
        self._first = first = self._first_needed(pages * PAGE_SIZE)
        keys = map(_paired, hashes[first:pages], self._full.pages[first:])
        self.pages = [-1] * first + [*map(self.pool.acquire, keys)]

    def extend(self, entries: range, parents: Sequence[int], certain: int) -> SegmentFields:
        self._grow(entries.stop)
        moves, self.moves = self.moves, []
        return self._placed(entries, moves)

    def peek(self, entries: Sequence[int]) -> SegmentFields:
        return self._placed(entries, ())

    def share(self, hashes: Sequence[bytes], first_new: int, prefix_len: int) -> None:
        super().share(hashes, first_new, prefix_len)
        self._free_passed(prefix_len)

    def match_stored(self, hashes: Sequence[bytes], first: int) -> Iterable[int]:
        assert self.pool.disk
        last_missing = 0
        for count, page_hash in enumerate(hashes[first:], first + 1):
            if not self.pool.disk.has(page_hash):
                last_missing = count
            elif last_missing <= self._first_needed(count * PAGE_SIZE):
                yield count

    def skip(self, matched: int, pages: int) -> None:
        self._free_passed(pages * PAGE_SIZE)

    def lend(self, holdings: Holdings, entries: int, nodes: int, sharers: int) -> None:
        self._grow(len(self._full.pages) * PAGE_SIZE)
        holdings.window_pages = self._table()

    def _key(self, hashes: Sequence[bytes], index: int) -> bytes:
        return _paired(hashes[index], self._full.pages[index])

    def _free_passed(self, prefix_len: int) -> None:
        while self._first < self._first_needed(prefix_len):
            self.pool.release(self.pages[self._first])
            self._first += 1

    def _placed(self, entries: Sequence[int], moves: Sequence[tuple[int, int]]) -> SegmentFields:
        return {"window": Placement(self.slots(entries), self._table(), moves)}

    def _table(self) -> list[int]:
        # A back end may read what it then masks, so a full page stands in for the freed ones.
        live = self.pages[self._first :]
        return live[:1] * self._first + live

    def _first_needed(self, prefix_len: int) -> int:
        oldest = max(prefix_len - self._window - PAGE_SIZE, 0) // PAGE_SIZE
        return oldest - oldest % _TILE_PAGES


def _paired(page_hash: bytes, full_page: int) -> bytes:
    return page_hash + full_page.to_bytes(4, "little")


class TargetFeatures(CacheGroup):
    """Features lie in the full-attention slots, so they are shared and freed with those pages.

    The target's next pass moves the accepted ones, but a draft head reads them before that.
    """

    def __init__(self, full: FullAttention) -> None:
        self._full = full
        self._sources: dict[int, int] = {}  # For each pending move's destination, its source.

    def slots(self, entries: Iterable[int]) -> list[int]:
        """Returns where these committed entries' features lie now."""
        return [self._sources.get(slot, slot) for slot in self._full.slots(entries)]

    def extend(self, entries: range, parents: Sequence[int], certain: int) -> SegmentFields:
        self._sources = {}
        return {}

    def commit(self, prefix_len: int, path: Sequence[int]) -> None:
        self._sources = {destination: source for source, destination in self._full.moves}
