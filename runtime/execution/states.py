"""The cache group of recurrent layers: where a state lies, and how each pass updates it.

A tree never changes the state. Its nodes leave their inputs in the tail, and the next call replays
the accepted ones. Only a snapshot at the end of a page lets another sequence start from there.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from specc.runtime.engines.base import NONE, ZERO_STATE, StateUpdate
from specc.runtime.execution.groups import CacheGroup, Holdings, SegmentFields, Stored, time_of_use
from specc.runtime.execution.pages import StatePools
from specc.runtime.limits import PAGE_SIZE


class RecurrentState(CacheGroup):
    def __init__(self, pools: StatePools) -> None:
        self._pools = pools
        self._snapshots = _Snapshots(pools)
        self._slot: int | None = None  # The sequence's own slot.
        self._state = ZERO_STATE  # The newest state's slot: its own, or a snapshot's.
        self._length = 0  # How many tokens that state has taken in.
        self._parents: list[int] = []  # The parent of each row since the last commit.
        self._certain = 0  # How many of those rows advanced the state at once.
        self._entries: list[int] = []  # Tail entries for the other rows, and then spare ones.
        self._accepted: list[int] = []  # The entries that the next pass must replay.
        self._lent: tuple[int, int] | None = None  # A snapshot for a GPU to fill, and its length.

    def match(self, hashes: Sequence[bytes]) -> Iterable[int]:
        cached = self._pools.snapshots.by_hash
        return [pages for pages, page_hash in enumerate(hashes, 1) if page_hash in cached]

    def resume(self, hashes: Sequence[bytes], pages: int, tokens: int) -> None:
        self._state = self._snapshots.resume(hashes, pages, tokens)
        self._length = pages * PAGE_SIZE

    def match_stored(self, hashes: Sequence[bytes], first: int) -> Iterable[int]:
        disk = self._pools.snapshots.disk
        assert disk
        return [pages for pages in range(first + 1, len(hashes) + 1) if disk.has(hashes[pages - 1])]

    def stored(self, first: int, pages: int) -> Iterable[Stored]:
        assert self._pools.snapshots.disk and self._slot is not None
        return [Stored(self._pools.snapshots.disk, pages - 1, self._slot)]

    def skip(self, matched: int, pages: int) -> None:
        assert self._slot is not None
        self._snapshots.diverge_at(matched)
        if pages * PAGE_SIZE > self._length:
            self._state, self._length = self._slot, pages * PAGE_SIZE

    def keep(self, hashes: Sequence[bytes], first_new: int, start: int) -> None:
        self._snapshots.keep(hashes, start)

    def touch(self, hashes: Sequence[bytes], start: int) -> None:
        if hashes and (disk := self._pools.snapshots.disk):
            disk.touch(hashes[-1], time_of_use(start, len(hashes) - 1))

    def room(self, prefix_len: int, sharers: int) -> int:
        return len(self._entries) + -(-self._pools.tail.available // sharers)

    def can_reserve(self, entries: int, nodes: int, spare_pages: int) -> bool:
        has_slot = self._slot is not None or self._pools.own.available > 0
        return has_slot and max(nodes, 1) <= len(self._entries) + self._pools.tail.available

    def reserve(self, entries: int, nodes: int) -> None:
        """Keeps at least one tail entry, so that a root always has room."""
        if self._slot is None:
            self._slot = self._pools.own.allocate()
        while len(self._entries) < max(nodes, 1):
            self._entries.append(self._pools.tail.allocate())

    def extend(self, entries: range, parents: Sequence[int], certain: int) -> SegmentFields:
        first = len(self._parents)
        if not self.can_reserve(0, nodes := first + len(parents) - self._certain - certain, 0):
            raise RuntimeError("the tail is full, and these rows had no entries reserved")
        self.reserve(0, nodes)
        self._parents += parents
        self._certain += certain
        inputs = [(NONE, entry) for entry in self._accepted]
        inputs += [(row, NONE) for row in range(certain)]
        end, self._accepted = self._length + len(inputs), []
        return {"updates": [*[self._advance(*given, end) for given in inputs], *self._walk(first)]}

    def commit(self, prefix_len: int, path: Sequence[int]) -> None:
        if len(self._parents) > self._certain:
            self._accepted = [self._entries[n - self._certain] for n in path[self._certain :]]
            self._keep_entries(self._accepted or self._entries[:1])
        self._parents, self._certain = [], 0

    def lend(self, holdings: Holdings, entries: int, nodes: int, sharers: int) -> None:
        """A GPU keeps its entries, so they are few enough for every sequence to have as many."""
        self.reserve(0, min(nodes, self._pools.lent_entries, self.room(0, sharers)))
        assert self._slot is not None
        holdings.tail_entries = self._entries
        holdings.state, holdings.own_state = self._state, self._slot
        holdings.state_length = self._length
        page_end = (self._length // PAGE_SIZE + 1) * PAGE_SIZE
        if not self._lent and (snapshot := self._snapshots.spare(page_end)) is not None:
            self._lent = snapshot, page_end
        if self._lent:
            holdings.snapshot, holdings.snapshot_at = self._lent

    def follow(self, prefix_len: int, snapshot: int) -> None:
        assert self._slot is not None
        if prefix_len > self._length:
            self._length, self._state = prefix_len, self._slot
        if self._lent and (length := self._lent[1]) <= prefix_len:
            if snapshot != self._lent[0]:  # The step was queued before it was lent.
                self._snapshots.disown(length)
            elif length == prefix_len:
                self._state = snapshot
            self._lent = None

    def share(self, hashes: Sequence[bytes], first_new: int, prefix_len: int) -> None:
        self._snapshots.register(hashes, self._state)

    def release(self) -> None:
        self._keep_entries([])
        self._snapshots.close()
        if self._slot is not None:
            self._pools.own.release(self._slot)

    def _keep_entries(self, kept: Sequence[int]) -> None:
        for entry in {*self._entries}.difference(kept):
            self._pools.tail.release(entry)
        self._entries = [*kept]

    def _advance(self, row: int, entry: int, end: int) -> StateUpdate:
        assert self._slot is not None
        self._length += 1
        snapshot = self._snapshots.take(self._length, end)
        source, self._state = self._state, self._slot if snapshot is None else snapshot
        return StateUpdate(row, entry, source, self._state)

    def _walk(self, first: int) -> Iterator[StateUpdate]:
        """Visits the new nodes and their ancestors depth first, with their states on a stack.

        A last child takes over its parent's level, so a chain needs only one.
        """
        top, needed = self._certain - 1, set[int]()
        for node in range(max(first, self._certain), len(self._parents)):
            while node != top and node not in needed:
                needed.add(node)
                node = self._parents[node]
        children = defaultdict(list)
        for node in sorted(needed, reverse=True):
            children[self._parents[node]].append(node)
        todo = [(node, self._state, ZERO_STATE - 1) for node in children[top]]
        while todo:
            node, source, level = todo.pop()
            row = node - first if node >= first else NONE
            yield StateUpdate(row, self._entries[node - self._certain], source, level)
            for place, child in enumerate(children[node]):
                todo.append((child, level, level - 1 if place else level))


class _Snapshots:
    """Saves a sequence's state where a later text is likely to diverge from it.

    That is where it diverged from an earlier text; at the last two pages of its prompt, since a
    chat template may rewrite the prompt's end; and at the last page of its answer so far.
    """

    def __init__(self, pools: StatePools) -> None:
        self._pool = pools.snapshots
        self._first_slot = pools.own.pages
        self._shares = pools.shares
        self._wanted: list[int] = []  # Where in the prompt to take them, in pages.
        self._held: list[int] = []
        self._unhashed: dict[int, int] = {}  # The held ones that are new, by their page counts.
        self._answers_hash = b""
        self._unsaved: tuple[bytes, int] | None = None  # The answer's, and its time of use.

    def resume(self, hashes: Sequence[bytes], pages: int, tokens: int) -> int:
        """Returns the slot of the state after the first `pages` pages."""
        if self._shares:
            last = (tokens - 1) // PAGE_SIZE
            self._wanted = [len(hashes), last - 1, last]
        if not pages:
            return ZERO_STATE
        self._held.append(snapshot := self._pool.acquire(hashes[pages - 1]))
        return self._first_slot + snapshot

    def diverge_at(self, pages: int) -> None:
        """Notes that the disk has an earlier text with this many of the same pages."""
        self._wanted.insert(0, pages)

    def take(self, length: int, end: int) -> int | None:
        """Returns a slot if the state after `length` tokens is wanted. The pass ends at `end`."""
        pages, offset = divmod(length, PAGE_SIZE)
        if offset or not (self._wanted and self._pool.available):
            return None
        if pages not in self._wanted and not self._wanted[-1] < pages == end // PAGE_SIZE:
            return None
        self._held.append(snapshot := self._pool.allocate())
        self._unhashed[pages] = snapshot
        return self._first_slot + snapshot

    def spare(self, length: int) -> int | None:
        """The same, for a slot that is held until the text gets there. Prompts keep half."""
        return self.take(length, length) if 2 * self._pool.available > self._pool.pages else None

    def disown(self, length: int) -> None:
        """Keeps a snapshot that was never filled from being found."""
        del self._unhashed[length // PAGE_SIZE]

    def keep(self, hashes: Sequence[bytes], start: int) -> None:
        """Saves the prompt's snapshots now. Of the answer's, only the last is worth the disk."""
        for pages in sorted(pages for pages in self._unhashed if pages <= len(hashes)):
            new = hashes[pages - 1], time_of_use(start, pages - 1)
            if pages in self._wanted:
                self._save(*new)
            else:
                self._unsaved = new

    def register(self, hashes: Sequence[bytes], state: int) -> None:
        outdated = []
        for pages in [pages for pages in self._unhashed if pages <= len(hashes)]:
            self._pool.register(self._unhashed.pop(pages), hashes[pages - 1])
            if pages not in self._wanted:
                outdated.append(self._answers_hash)
                self._answers_hash = hashes[pages - 1]
        self._release(state, *(self._first_slot + own for own in self._unhashed.values()))
        for page_hash in outdated:
            self._pool.forget(page_hash)

    def close(self) -> None:
        if self._unsaved:
            self._save(*self._unsaved)
        self._release()

    def _save(self, page_hash: bytes, used: int) -> None:
        assert self._pool.disk
        self._pool.disk.save(page_hash, used, partial(self._slot_of, page_hash))

    def _slot_of(self, page_hash: bytes) -> int | None:
        snapshot = self._pool.by_hash.get(page_hash)
        return None if snapshot is None else self._first_slot + snapshot

    def _release(self, *needed_slots: int) -> None:
        for snapshot in [own for own in self._held if self._first_slot + own not in needed_slots]:
            self._held.remove(snapshot)
            self._pool.release(snapshot)
