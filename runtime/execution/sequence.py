"""Tracks one sequence's pages and slots in a model's cache. The engine holds the memory."""

import hashlib
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from specc.runtime.engines.base import Segment, Shaping
from specc.runtime.execution.groups import (
    CacheGroup,
    FullAttention,
    Holdings,
    SlidingWindow,
    Stored,
    TargetFeatures,
)
from specc.runtime.execution.pages import PagePool
from specc.runtime.execution.scope import UNSALTED, Scope
from specc.runtime.execution.states import RecurrentState
from specc.runtime.limits import PAGE_SIZE

NO_PARENT = -1
_DIGEST_BYTES = 32


class ExtraKey(NamedTuple):
    """Something besides tokens that the cache depends on from `position` on, such as a picture."""

    position: int
    key: bytes


class KvSequence:
    """A committed prefix, and then a *tail* of tree nodes, in each of the model's cache groups."""

    def __init__(
        self, pool: PagePool, scope: Scope = UNSALTED, extra_keys: Sequence[ExtraKey] = ()
    ) -> None:
        self.extra_keys = extra_keys
        self._pool = pool
        self._scope = scope
        # No later process could find the pages under a private scope's random salt.
        self._disk = None if scope.is_private else pool.disk
        self._start_empty()

    def _start_empty(self) -> None:
        self.prefix_len = 0
        self._hashes: list[bytes] = []  # One for each full page that has been matched or shared.
        self._tail: list[int] = []  # Each node's attention mask over the tail, as bits.
        self._last_path: Sequence[int] = ()
        self._start = time.time_ns()
        pool = self._pool
        self._full = full = FullAttention(pool)
        self._groups: list[CacheGroup] = [full]  # The others may read its block table.
        if pool.window_pool:
            self._groups.append(SlidingWindow(pool.window_pool, pool.window, full))
        if pool.state_pools:
            self._groups.append(RecurrentState(pool.state_pools))
        self._features = TargetFeatures(full)
        if pool.features:
            self._groups.append(self._features)

    @property
    def tail_len(self) -> int:
        return len(self._tail)

    @property
    def pages(self) -> int:
        return len(self._full.pages)

    def feature_slots(self, positions: Iterable[int]) -> list[int]:
        return self._features.slots(positions)

    def match_prefix(self, tokens: Sequence[int]) -> None:
        """Starts from the longest cached prefix that every group can serve.

        The last token is never matched, because the cache holds no logits.
        """
        hashes = self._cached_hashes(tokens)
        pages = max(set.intersection(*({0, *group.match(hashes)} for group in self._groups)))
        for group in self._groups:
            group.resume(hashes, pages, len(tokens))
        self.prefix_len, self._hashes = pages * PAGE_SIZE, hashes[:pages]
        self._start = time.time_ns()

    def restore(self, tokens: Sequence[int]) -> Iterator[None]:
        """Goes on from `match_prefix` with what the disk has, and yields after each file.

        The files are read into its own pages, so it may be closed at any yield.
        """
        if not self._disk:
            return
        first, hashes, groups = len(self._hashes), [*self._hashes], self._groups
        while (len(hashes) + 1) * PAGE_SIZE < len(tokens) and self._disk.has(
            page_hash := self._next_digest(hashes, tokens) + self._scope.salt
        ):
            hashes.append(page_hash)
        loaded = set[Stored]()
        while len(hashes) > first:
            pages = max(
                set.intersection(*({first, *g.match_stored(hashes, first)} for g in groups))
            )
            if not self.reserve(pages * PAGE_SIZE):
                break
            needed = (
                [own for g in groups for own in g.stored(first, pages)] if pages > first else []
            )
            for stored in [own for own in needed if own not in loaded]:
                if not stored.disk.load(hashes[stored.number], stored.place):
                    del hashes[stored.number :]  # What comes before a damaged file is still of use.
                    break
                loaded.add(stored)
                yield
            else:
                self._skip(hashes, pages)
                break
        for group in groups:
            group.touch(self._hashes, self._start)

    def cache_full_pages(self, tokens: Sequence[int]) -> None:
        """Offers the prefix's full pages to other sequences. Call it right after each pass."""
        hashes, first_new = self._hashes, len(self._hashes)
        while len(hashes) < self.prefix_len // PAGE_SIZE:
            hashes.append(self._next_digest(hashes, tokens) + self._scope.salt)
        for group in self._groups:
            if self._disk:
                group.keep(hashes, first_new, self._start)
            group.share(hashes, first_new, self.prefix_len)

    def room(self, sharers: int) -> int:
        """Returns the nodes that would fit, if `sharers` sequences split the free memory."""
        return min([group.room(self.prefix_len, sharers) for group in self._groups])

    def reserve(self, entries: int, spare_pages: int = 0, nodes: int = 0) -> bool:
        """Takes the memory for `entries` entries in all, of which `nodes` may be rejected.

        It takes nothing unless every group has room, and `spare_pages` would be left.
        """
        for group in self._groups:
            if not group.can_reserve(entries, nodes, spare_pages):
                return False
        for group in self._groups:
            group.reserve(entries, nodes)
        return True

    def lend(self, entries: int, nodes: int, sharers: int) -> Holdings:
        """Reserves ahead for a GPU that decodes by itself, as far as a fair share allows."""
        holdings = Holdings()
        for group in self._groups:
            group.lend(holdings, entries, nodes, sharers)
        return holdings

    def follow(self, prefix_len: int, tokens: Sequence[int], snapshot: int = -1) -> None:
        """Catches up with that GPU, once a pass has moved these first tokens into place."""
        self.prefix_len = prefix_len
        for group in self._groups:
            group.follow(prefix_len, snapshot)
        self.cache_full_pages(tokens)

    def trim(self, entries: int) -> None:
        """Gives back the pages past this many entries, except those that a pending move reads."""
        for group in self._groups:
            group.trim(entries)

    def extend(
        self,
        tokens: Sequence[int],
        parents: Sequence[int],
        scored: int,
        certain: int = 0,
        draws: bytes = b"",
        shaping: Shaping | None = None,
    ) -> Segment:
        """Appends nodes to the tail, and returns the rows that the engine must run next.

        A parent is an earlier node of the tail, or NO_PARENT for the end of the prefix.
        The last `scored` rows get logits. A tail may start with a chain of `certain` rows, which
        the commit must keep.
        """
        tail, first, prefix_len = self._tail, len(self._tail), self.prefix_len
        entries = range(prefix_len + first, prefix_len + first + len(tokens))
        if not self.reserve(entries.stop):
            raise RuntimeError("the cache is full, and these rows had no pages reserved")
        for node, parent in enumerate(parents, first):
            tail.append(1 << node | (0 if parent == NO_PARENT else tail[parent]))
        masks, fields = tail[first:], {}
        for group in self._groups:
            fields.update(group.extend(entries, parents, certain))
        return Segment(
            tokens=tokens,
            positions=[prefix_len + mask.bit_count() - 1 for mask in masks],
            masks=masks,
            prefix_len=prefix_len,
            scored=scored,
            draws=draws,
            shaping=shaping,
            **fields,
        )

    def extend_chain(self, tokens: Sequence[int], scored: int) -> Segment:
        """Appends tokens that are certain, such as a prompt's, and commits them at once."""
        segment = self.extend(tokens, range(NO_PARENT, len(tokens) - 1), scored, len(tokens))
        self.commit(range(len(tokens)))
        return segment

    def peek(self, tokens: Sequence[int]) -> Segment:
        """Returns rows for another model that only reads this cache. Each sees the whole prefix."""
        # Until the next pass makes the moves, the accepted path lies where it was scored.
        path = self._last_path if self._full.moves else [0]
        start, rows, fields = self.prefix_len - len(path), len(tokens), {}
        for group in self._groups:
            fields.update(group.peek([start] * rows))
        return Segment(
            tokens=tokens,
            positions=[self.prefix_len] * rows,
            masks=[sum(1 << node for node in path)] * rows,
            prefix_len=start,
            scored=rows,
            **fields,
        )

    def commit(self, path: Sequence[int]) -> None:
        """Adds these nodes of the tail to the prefix, and drops the others.

        The engine's next pass moves their entries, so the tail keeps its pages until `trim`.
        """
        for group in self._groups:
            group.commit(self.prefix_len, path)
        self.prefix_len += len(path)
        self._tail, self._last_path = [], path

    def close(self) -> None:
        """Releases all of its memory. The sequence is then empty, and can be used again."""
        for group in self._groups:
            group.release()
        self._start_empty()

    def _skip(self, hashes: Sequence[bytes], pages: int) -> None:
        first = len(self._hashes)
        self.prefix_len, self._hashes = pages * PAGE_SIZE, [*hashes[:pages]]
        for group in self._groups:
            group.skip(len(hashes), pages)
            group.share(self._hashes, first, self.prefix_len)

    def _cached_hashes(self, tokens: Sequence[int]) -> list[bytes]:
        """Returns the hashes of the text's first pages, as far as the pool has them."""
        hashes, salts = list[bytes](), deque([*self._scope.readable, self._scope.salt])
        while (len(hashes) + 1) * PAGE_SIZE < len(tokens):
            digest = self._next_digest(hashes, tokens)
            for _ in range(len(salts)):
                if digest + salts[0] in self._pool.by_hash:
                    break  # This salt stays first, since it is likely to have the next page too.
                salts.rotate(-1)
            else:
                break
            hashes.append(digest + salts[0])
        return hashes

    def _next_digest(self, hashes: Sequence[bytes], tokens: Sequence[int]) -> bytes:
        """Digests all tokens and extra keys up to the next page's end. A salt makes it a hash."""
        start = len(hashes) * PAGE_SIZE
        content = hashes[-1][:_DIGEST_BYTES] if hashes else bytes(_DIGEST_BYTES)
        content += array("i", tokens[start : start + PAGE_SIZE]).tobytes()
        for position, key in self.extra_keys:
            if start <= position < start + PAGE_SIZE:
                content += array("i", [position, len(key)]).tobytes() + key
        return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()
