"""Moves full pages and snapshots between the engines and the cache's folder.

A new page waits in a queue. Between two steps, a few of those are copied out of their engine, and
a thread of its own writes them. A page that has been evicted from memory by then is left out.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from threading import Thread
from typing import NamedTuple

from specc.runtime.engines.state_memory import Span, StateMemory
from specc.runtime.execution.disk.folder import CacheFolder, Entry, file_size
from specc.runtime.limits import DISK_BUFFER_BYTES
from specc.runtime.system import Bytes, allocate
from specc.runtime.threads import start_thread

_MOST_WAITING = 1 << 16
_IDLE_SECONDS = 0.005  # With nothing else to do, it waits this long for the disk at a time.

Locate = Callable[[], int | None]  # It returns where a page lies now, if it is still cached.


class _Waiting(NamedTuple):
    pages: "DiskPages"
    page_hash: bytes
    used: int
    locate: Locate | None  # It is None if the page was only used again.


class DiskCache:
    """Only the scheduler's thread may call it."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder = folder
        self.waiting: deque[_Waiting] = deque(maxlen=_MOST_WAITING)
        self._buffer = allocate(DISK_BUFFER_BYTES)
        self._writer: Thread | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.waiting) or self._is_writing

    def save_some(self, is_idle: bool = False) -> None:
        """Hands the next pages to the writer, unless it is still busy with the last ones."""
        if is_idle and self._writer:
            self._writer.join(_IDLE_SECONDS)
        if not self.waiting or self._is_writing:
            return
        if self.waiting[0].pages.size > len(self._buffer):
            self._buffer = allocate(self.waiting[0].pages.size)
        entries, room = [], self._buffer
        while self.waiting and self.waiting[0].pages.size <= len(room):
            pages, page_hash, used, locate = self.waiting.popleft()
            if locate is None:
                entries.append(Entry(pages.name_of(page_hash), used))
            elif (index := locate()) is not None:
                content, room = room[: pages.size], room[pages.size :]
                pages.copy_out(index, content)
                entries.append(Entry(pages.name_of(page_hash), used, content))
        try:
            self._writer = start_thread(partial(self.folder.write, entries), "specc-disk")
        except RuntimeError:  # Python starts no thread while it exits.
            self.folder.write(entries)

    @property
    def _is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()


class DiskPages:
    """One pool's pages, or its snapshots, as they lie on the disk."""

    def __init__(
        self, cache: DiskCache, memory: StateMemory, owner: str, parts: Mapping[str, int]
    ) -> None:
        """`owner` names the pool among all bundles. `parts` has a page's bytes in each state."""
        self.size = file_size(sum(parts.values()))
        self._cache, self._memory, self._parts = cache, memory, parts
        self._key = hashlib.blake2b(f"{owner} {memory.maker}".encode()).digest()
        self._read = allocate(self.size)

    def name_of(self, page_hash: bytes) -> str:
        return hashlib.blake2b(page_hash, digest_size=32, key=self._key).hexdigest()

    def has(self, page_hash: bytes) -> bool:
        return self._cache.folder.has(self.name_of(page_hash))

    def load(self, page_hash: bytes, index: int) -> bool:
        """Reads a page into the engine. If its file is lost or damaged, nothing changes there."""
        if is_whole := self._cache.folder.read(self.name_of(page_hash), self._read):
            self._memory.write(self._spans(index, self._read))
        return is_whole

    def clear(self, index: int) -> None:
        """Writes zeros to a page that is not in use, so that the system gives it memory."""
        self._read[:] = 0
        self._memory.write(self._spans(index, self._read))

    def save(self, page_hash: bytes, used: int, locate: Locate) -> None:
        self._cache.waiting.append(_Waiting(self, page_hash, used, locate))

    def touch(self, page_hash: bytes, used: int) -> None:
        self._cache.waiting.append(_Waiting(self, page_hash, used, None))

    def copy_out(self, index: int, content: Bytes) -> None:
        self._memory.read(self._spans(index, content))

    def _spans(self, index: int, content: Bytes) -> list[Span]:
        spans = []
        for state, size in self._parts.items():
            spans.append(Span(state, index * size, content[:size]))
            content = content[size:]
        return spans
