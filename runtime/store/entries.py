"""The cached bundles: each is a folder with the bundle and a record of how it was made."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from specc.runtime.bundle.manifest import MANIFEST_NAME
from specc.runtime.errors import SpeccError
from specc.runtime.system import cache_folder

_RECORD = "record.json"


@dataclass(frozen=True, kw_only=True)
class Record:
    source: str
    fingerprint: str
    drafting: str  # a sentence for the user


@dataclass(frozen=True)
class Entry:
    name: str

    @property
    def folder(self) -> Path:
        return _root() / self.name

    @property
    def bundle(self) -> Path:
        return self.folder / "bundle"

    @property
    def record(self) -> Record | None:
        """None, unless its compile has finished."""
        with suppress(OSError, ValueError, TypeError):
            if (self.bundle / MANIFEST_NAME).is_file():
                return Record(**json.loads((self.folder / _RECORD).read_bytes()))
        return None

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def finish(self, record: Record) -> None:
        (self.folder / _RECORD).write_text(json.dumps(asdict(record)), encoding="utf-8")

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
