"""The cached bundles: each is a folder with the bundle and a record of how it was made."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from specc.runtime.bundle.manifest import Manifest
from specc.runtime.bundle.migrations import migrate_record
from specc.runtime.errors import SpeccError
from specc.runtime.system import cache_folder

_RECORD = "record.json"


class Failure(NamedTuple):
    """A failed compile that should have replaced the cached bundle."""

    compiler: str
    commit: str | None
    time: float
    error: str


@dataclass(frozen=True, kw_only=True)
class Record:
    """Says how a cached bundle was made. A new field needs a default, for older records."""

    source: str
    fingerprint: str
    drafting: str  # A sentence that tells the user which drafters it has.
    folder: str = "bundle"  # The bundle's folder, relative to the entry's.
    contents: str | None = None
    compiler: str | None = None  # The digest of the compiler's code.
    commit: str | None = None  # Only a model from the hub has one.
    failure: Failure | None = None


@dataclass(frozen=True)
class Entry:
    name: str

    @property
    def folder(self) -> Path:
        return _root() / self.name

    @property
    def record(self) -> Record | None:
        """The entry's record, or None if no compile has finished."""
        with suppress(OSError, ValueError, TypeError):
            stored = dict(json.loads((self.folder / _RECORD).read_bytes()))
            migrate_record(stored, lambda: Manifest.read(self.folder / "bundle").target.revision)
            # A later specc may have added fields.
            record = Record(**{f.name: stored[f.name] for f in fields(Record) if f.name in stored})
            return replace(record, failure=record.failure and Failure(*record.failure))
        return None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def bundle_of(self, record: Record) -> Path:
        return self.folder / record.folder

    def write(self, record: Record) -> None:
        """Switches later starts to the record's bundle, in one rename. Hold the lock."""
        with (new := self.folder / f"{_RECORD}.new").open("w", encoding="utf-8") as file:
            json.dump(asdict(record), file)
            file.flush()
            os.fsync(file.fileno())
        new.replace(self.folder / _RECORD)

    @contextmanager
    def new_folder(self) -> Iterator[str]:
        """Names a folder for a new bundle, and then keeps only the recorded one. Hold the lock."""
        self._sweep()
        try:
            yield f"{secrets.token_hex(4)}/bundle"
        finally:
            self._sweep()

    def _sweep(self) -> None:
        """Removes unrecorded bundles. Open files stay usable, and on Windows wait for next time."""
        if (record := self.record) is None:
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        for path in self.folder.iterdir():
            if path.is_dir() and not self.bundle_of(record).is_relative_to(path):
                shutil.rmtree(path, ignore_errors=True)

    def clear(self) -> None:
        """Removes the record first, so that half a bundle is never used. Hold the lock."""
        (self.folder / _RECORD).unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)

    @contextmanager
    def locked(self, wait: bool) -> Iterator[None]:
        """Holds the entry's lock. Without `wait`, it raises `BusyError` if the lock is taken."""
        from filelock import FileLock, Timeout  # A cached start skips this slow import.

        try:
            _root().mkdir(parents=True, exist_ok=True)
            lock = FileLock(_root() / f"{self.name}.lock").acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise BusyError(f"another process is compiling {self.name}") from None
        except OSError as error:
            raise SpeccError(
                f"cannot write in {_root()}: {error.strerror}; set SPECC_CACHE to another folder"
            ) from error
        with lock:
            yield


class BusyError(SpeccError):
    pass


def entries() -> list[Entry]:
    return [Entry(path.name) for path in sorted(_root().glob("*")) if path.is_dir()]


def _root() -> Path:
    return cache_folder() / "bundles"
