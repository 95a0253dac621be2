"""The files of the prefix cache: private, bounded in size, and shared between processes.

A file holds one page or snapshot, in whole blocks. Its last bytes are a checksum that also covers
its name, which it gets only once it is whole. Nothing is synced, since the checksum finds whatever
a crash has harmed. Files bypass the page cache, which would cost more than the disk itself.
"""

import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash
from filelock import FileLock

from specc.runtime.errors import SpeccError
from specc.runtime.system import BLOCK, Bytes, DirectFile, make_private_folder, write_uncached

_SUBFOLDER = "specc-pages"  # The user's own folder keeps its permissions and its other files.
_LOCK, _TOTAL, _UNFINISHED = "lock", "total", "unfinished"
_NAME = re.compile("[0-9a-f]{64}")
_CHECKSUM_BYTES = 8
_LOCK_SECONDS = 5
_LEFT_BY_EVICTION = 0.9  # An eviction lists all files, so it makes room for many writes.

_log = logging.getLogger("specc")


def file_size(content_size: int) -> int:
    """Returns the size of an entry's buffer, which must begin at a block of memory."""
    return content_size + _CHECKSUM_BYTES + -(content_size + _CHECKSUM_BYTES) % BLOCK


class Entry(NamedTuple):
    name: str
    used: int  # A time in nanoseconds. The entry with the earliest is evicted first.
    content: Bytes | None = None  # Without one, only the time of an existing file changes.


class CacheFolder:
    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = path.absolute() / _SUBFOLDER, limit
        self._has_warned = False
        try:
            make_private_folder(self._path)
        except OSError as error:
            raise SpeccError(
                f"cannot keep the prefix cache in {path} ({error.strerror}); choose another folder"
            ) from error

    def size(self) -> int:
        """Returns the bytes of all entries, of any bundle."""
        with suppress(OSError):
            return sum(file.st_size for file in self._files().values())
        return 0

    def has(self, name: str) -> bool:
        return os.path.exists(self._path / name)  # noqa: PTH110 (it raises nothing)

    def read(self, name: str, content: Bytes) -> bool:
        """Fills `content`, and returns whether the file was there and whole."""
        with suppress(OSError, SpeccError):
            DirectFile(self._path / name).read(range(len(content)), content)
            return content[-_CHECKSUM_BYTES:].tobytes() == _checksum(name, content)
        return False

    def write(self, entries: Sequence[Entry]) -> None:
        """Stores the entries. If that fails, as on a full disk, they are only not cached."""
        for name, used, content in entries:
            if content is None:
                with suppress(OSError):
                    os.utime(self._path / name, ns=(used, used))
        new = [(name, used, content) for name, used, content in entries if content is not None]
        try:
            if new:
                make_private_folder(self._path)  # Someone may have deleted it.
                with FileLock(self._path / _LOCK, _LOCK_SECONDS, mode=0o600):
                    for entry in new:
                        self._store(*entry)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot add to the prefix cache in %s (%s)", self._path, error)

    def _store(self, name: str, used: int, content: Bytes) -> None:
        if len(content) > self._limit or not self._claim(len(content), used):
            return
        content.data[-_CHECKSUM_BYTES:] = _checksum(name, content)
        unfinished = self._path / _UNFINISHED  # The next writer reuses what a killed one leaves.
        try:
            write_uncached(unfinished, content)
            os.utime(unfinished, ns=(used, used))
            unfinished.replace(self._path / name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _claim(self, size: int, used: int) -> bool:
        """Adds a file's size to the total before it is written, so the total is never too low."""
        with open(self._path / _TOTAL, "r+b", 0, opener=_for_owner) as file:
            record = file.read(8 + _CHECKSUM_BYTES)
            total, is_known = int.from_bytes(record[:8], "little"), record == _record(record[:8])
            if not is_known or total + size > self._limit:
                total = self._evict(int(self._limit * _LEFT_BY_EVICTION) - size, used)
            fits = total + size <= self._limit
            file.seek(0)
            file.write(_record((total + size * fits).to_bytes(8, "little")))
        return fits

    def _evict(self, wanted: int, used: int) -> int:
        """Deletes the files that were used least recently, and returns the size of the others.

        It spares those that were used later, so a long text's end never replaces its start.
        """
        files = self._files()
        total = sum(file.st_size for file in files.values())
        for name in sorted(files, key=lambda name: files[name].st_mtime_ns):
            if total <= wanted or (files[name].st_mtime_ns > used and total <= self._limit):
                break
            (self._path / name).unlink(missing_ok=True)
            total -= files[name].st_size
        return total

    def _files(self) -> dict[str, os.stat_result]:
        with os.scandir(self._path) as listing:
            return {each.name: each.stat() for each in listing if _NAME.fullmatch(each.name)}


def _checksum(name: str, content: Bytes) -> bytes:
    return xxhash.xxh3_64_digest(content.data[:-_CHECKSUM_BYTES], seed=int(name[:16], 16))


def _record(total: bytes) -> bytes:
    return total + xxhash.xxh3_64_digest(total)


def _for_owner(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
