"""Writes output under a temporary name, so that a failure leaves what was there before."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from specc.runtime.bundle.manifest import MANIFEST_NAME, PLANS_FOLDER, read_fields
from specc.runtime.errors import SpeccError

# Errors end with this remedy for a full disk. A compile for the cache has no -o, and sets its own.
ELSEWHERE = ContextVar("elsewhere", default="choose another -o")
_OLD = ".replaced"


@contextmanager
def scratch_beside(destination: Path) -> Iterator[Path]:
    """Yields a temporary folder on the same disk, so that its files can be renamed into place."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(destination.parent)
        scratch = destination.parent / f".{destination.name}.partial-{secrets.token_hex(4)}"
        with _claimed(scratch):
            scratch.mkdir(0o700)
            yield scratch
    except OSError as error:
        raise SpeccError(
            f"cannot write {destination}: {error.strerror or error}; make room or {ELSEWHERE.get()}"
        ) from error


@contextmanager
def _claimed(scratch: Path) -> Iterator[None]:
    """Locks a scratch folder for longer than it exists, so an unlocked one has been abandoned."""
    lock = Path(f"{scratch}.lock")
    with FileLock(lock, timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            with suppress(OSError):  # Windows removes it on release instead.
                lock.unlink()


def _remove_abandoned(parent: Path) -> None:
    """Removes the scratch folders that killed runs left here, for any destination."""
    for path in parent.glob(".*.partial-*"):
        if found := re.fullmatch(r"(\.(.+)\.partial-\w{8})(\.lock)?", path.name):
            scratch, destination = parent / found[1], parent / found[2]
            with suppress(OSError), _claimed(scratch):  # A live run's, or another user's, stays.
                _restore(scratch / _OLD, destination)


def _restore(old: Path, destination: Path) -> None:
    """Puts the old bundle back, if a run ended after moving it out and before moving the new in."""
    if old.exists() and not destination.exists():
        old.rename(destination)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields a path to write, which is renamed to `destination` if the block succeeds."""
    with scratch_beside(destination) as scratch:
        yield scratch / destination.name
        (scratch / destination.name).replace(destination)


def require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise SpeccError(
            f"the disk is full: the weights need {size / 1e6:,.1f} MB, and "
            f"{free / 1e6:,.1f} MB are free; make room or {ELSEWHERE.get()}"
        )


@contextmanager
def staged_bundle(destination: Path) -> Iterator[Path]:
    """Yields an empty folder that replaces `destination` if the block succeeds."""
    destination = destination.resolve()
    _require_replaceable(destination)
    with scratch_beside(destination) as scratch:
        new, old = scratch / "new", scratch / _OLD
        new.mkdir()
        yield new
        _require_replaceable(destination)  # It may have changed during the compile.
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            _restore(old, destination)


def _require_replaceable(destination: Path) -> None:
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    try:
        own = {MANIFEST_NAME, *read_fields(destination).get("files", ())}
    except SpeccError:
        raise SpeccError(
            f"{destination} exists and is not a bundle; remove it or choose another -o"
        ) from None
    for path in destination.rglob("*"):
        is_plan = path.parent == destination / PLANS_FOLDER and path.suffix in (".plan", ".cache")
        if not (path.is_dir() or is_plan or path.relative_to(destination).as_posix() in own):
            raise SpeccError(f"{path} is not part of that bundle; move it or choose another -o")
