"""One sequence's recurrent state: where it lies, and the updates that each call makes to it.

A tree never changes the state. Its nodes leave their inputs in the tail, and the next call replays
the accepted ones. Only a snapshot at the end of a page lets another sequence start from there.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from specc.runtime.engines.base import NONE, ZERO_STATE, Update
from specc.runtime.execution.pages import StatePools
from specc.runtime.limits import PAGE_SIZE


class StateTable:
    def __init__(self, pools: StatePools) -> None:
        self._pools = pools
        self._snapshots = _Snapshots(pools)
        self._slot: int | None = None  # its own
        self._state = ZERO_STATE  # where the newest lies: there, or in a snapshot
        self._length = 0  # the tokens that it has taken in
        self._parents: list[int] = []  # of the rows since the last commit
        self._certain = 0  # the first of those, which advanced the state at once
        self._entries: list[int] = []  # of the tail: for the other rows, and then spare ones
        self._accepted: list[int] = []  # entries that are yet to be replayed

    def match(self, hashes: Sequence[bytes], tokens: int) -> int:
        """Starts from the last of a text's cached pages that has a snapshot, and counts them."""
        pages, self._state = self._snapshots.match(hashes, tokens)
        self._length = pages * PAGE_SIZE
        return pages

    def room(self, sharers: int) -> int:
        """The nodes that it could have, if so many sequences shared the free entries."""
        return len(self._entries) + -(-self._pools.tail.available // sharers)

    def reserve(self, nodes: int) -> bool:
        """It keeps one entry from the start, so a root always has room."""
        if max(nodes, 1) > self.room(1) or (self._slot is None and not self._pools.own.available):
            return False
        if self._slot is None:
            self._slot = self._pools.own.allocate()
        while len(self._entries) < max(nodes, 1):
            self._entries.append(self._pools.tail.allocate())
        return True

    def extend(self, parents: Sequence[int], certain: int) -> list[Update]:
        """The updates for these rows, after those of the last commit."""
        first = len(self._parents)
        if not self.reserve(first + len(parents) - self._certain - certain):
            raise RuntimeError("the tail is full, and these rows had no entries reserved")
        self._parents += parents
        self._certain += certain
        inputs = [(NONE, entry) for entry in self._accepted]
        inputs += [(row, NONE) for row in range(certain)]
        end, self._accepted = self._length + len(inputs), []
        return [*(self._advance(*given, end) for given in inputs), *self._walk(first)]

    def commit(self, path: Sequence[int]) -> None:
        if len(self._parents) > self._certain:
            self._accepted = [self._entries[n - self._certain] for n in path[self._certain :]]
            self._keep_entries(self._accepted or self._entries[:1])
        self._parents, self._certain = [], 0

    def register(self, hashes: Sequence[bytes]) -> None:
        """Offers its new snapshots to others. Call it right after the engine has run."""
        self._snapshots.register(hashes, self._state)

    def close(self) -> None:
        self._keep_entries([])
        self._snapshots.release()
        if self._slot is not None:
            self._pools.own.release(self._slot)

    def _keep_entries(self, kept: Sequence[int]) -> None:
        for entry in {*self._entries}.difference(kept):
            self._pools.tail.release(entry)
        self._entries = [*kept]

    def _advance(self, row: int, entry: int, end: int) -> Update:
        assert self._slot is not None
        self._length += 1
        snapshot = self._snapshots.take(self._length, end)
        source, self._state = self._state, self._slot if snapshot is None else snapshot
        return Update(row, entry, source, self._state)

    def _walk(self, first: int) -> Iterator[Update]:
        """Depth first over the new nodes and their ancestors, with the states on a stack.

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
            yield Update(row, self._entries[node - self._certain], source, level)
            for place, child in enumerate(children[node]):
                todo.append((child, level, level - 1 if place else level))


class _Snapshots:
    """Takes them where a later text is likely to part from this one.

    That is where this one parted from an earlier text, at the last two pages of its prompt, since a
    template may rewrite the prompt's end, and at the last page of its answer so far.
    """

    def __init__(self, pools: StatePools) -> None:
        self._pool = pools.snapshots
        self._first_slot = pools.own.pages
        self._shares = pools.shares
        self._wanted: list[int] = []  # each as a number of pages
        self._held: list[int] = []
        self._unhashed: dict[int, int] = {}  # those of them that it has written, by their pages
        self._answers_hash = b""

    def match(self, hashes: Sequence[bytes], tokens: int) -> tuple[int, int]:
        if self._shares:
            last = (tokens - 1) // PAGE_SIZE
            self._wanted = [len(hashes), last - 1, last]
        for pages in range(len(hashes), 0, -1):
            if (snapshot := self._pool.acquire(hashes[pages - 1])) is not None:
                self._held.append(snapshot)
                return pages, self._first_slot + snapshot
        return 0, ZERO_STATE

    def take(self, length: int, end: int) -> int | None:
        """A slot for the state after `length` tokens, in a call that goes on to `end`."""
        pages, offset = divmod(length, PAGE_SIZE)
        if offset or not (self._wanted and self._pool.available):
            return None
        if pages not in self._wanted and not self._wanted[-1] < pages == end // PAGE_SIZE:
            return None
        self._held.append(snapshot := self._pool.allocate())
        self._unhashed[pages] = snapshot
        return self._first_slot + snapshot

    def register(self, hashes: Sequence[bytes], state: int) -> None:
        outdated = []
        for pages in [pages for pages in self._unhashed if pages <= len(hashes)]:
            self._pool.register(self._unhashed.pop(pages), hashes[pages - 1])
            if pages not in self._wanted:
                outdated.append(self._answers_hash)
                self._answers_hash = hashes[pages - 1]
        self.release(state, *(self._first_slot + own for own in self._unhashed.values()))
        for page_hash in outdated:
            self._pool.forget(page_hash)

    def release(self, *needed_slots: int) -> None:
        for snapshot in [own for own in self._held if self._first_slot + own not in needed_slots]:
            self._held.remove(snapshot)
            self._pool.release(snapshot)
