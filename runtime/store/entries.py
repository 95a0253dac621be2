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

from specc.runtime.errors import SpeccError
from specc.runtime.system import cache_folder

_RECORD = "record.json"


class Failure(NamedTuple):
    """A compile that was to replace the bundle."""

    compiler: str
    commit: str | None
    time: float
    error: str


@dataclass(frozen=True, kw_only=True)
class Record:
    """The first release wrote only the fields that have no default."""

    source: str
    fingerprint: str
    drafting: str  # a sentence for the user
    folder: str = "bundle"  # within the entry's
    contents: str | None = None
    compiler: str | None = None  # its digest
    commit: str | None = None  # for a model from the hub
    failure: Failure | None = None


@dataclass(frozen=True)
class Entry:
    name: str

    @property
    def folder(self) -> Path:
        return _root() / self.name

    @property
    def record(self) -> Record | None:
        """None, unless a compile has finished."""
        with suppress(OSError, ValueError, TypeError):
            stored = json.loads(
                (self.folder / _RECORD).read_bytes()
            )  # a later specc may add fields
            record = Record(**{f.name: stored[f.name] for f in fields(Record) if f.name in stored})
            return replace(record, failure=record.failure and Failure(*record.failure))
        return None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def bundle_of(self, record: Record) -> Path:
        return self.folder / record.folder

    def write(self, record: Record) -> None:
        """With its lock held. This one rename moves every later start to the record's bundle."""
        with (new := self.folder / f"{_RECORD}.new").open("w", encoding="utf-8") as file:
            json.dump(asdict(record), file)
            file.flush()
            os.fsync(file.fileno())
        new.replace(self.folder / _RECORD)

    @contextmanager
    def new_folder(self) -> Iterator[str]:
        """With its lock held. Afterwards, only the bundle that the record names is left."""
        self._sweep()
        try:
            yield f"{secrets.token_hex(4)}/bundle"
        finally:
            self._sweep()

    def _sweep(self) -> None:
        """A process keeps the files that it has open. On Windows they stay until the next sweep."""
        if (record := self.record) is None:
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        for path in self.folder.iterdir():
            if path.is_dir() and not self.bundle_of(record).is_relative_to(path):
                shutil.rmtree(path, ignore_errors=True)

    def clear(self) -> None:
        """With its lock held. The record goes first, so that no half of a bundle is ever used."""
        (self.folder / _RECORD).unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)

    @contextmanager
    def locked(self, wait: bool) -> Iterator[None]:
        """Without `wait`, it raises `BusyError` if another process or thread has the lock."""
        from filelock import FileLock, Timeout  # a slow import, which a cached start can spare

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
