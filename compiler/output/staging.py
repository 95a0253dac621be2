"""Writes output under a temporary name, so that a failure leaves what was there before."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from specc.runtime.bundle.manifest import MANIFEST_NAME, PLANS_FOLDER, read_fields
from specc.runtime.errors import SpeccError


@contextmanager
def scratch_beside(destination: Path) -> Iterator[Path]:
    """A temporary folder from which a rename reaches `destination`."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{destination.name}.partial-"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=destination.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise SpeccError(
            f"cannot write {destination}: {error.strerror or error}; make room or choose another -o"
        ) from error


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """A path to write, which is renamed to `destination` if the block succeeds."""
    with scratch_beside(destination) as scratch:
        yield scratch / destination.name
        (scratch / destination.name).replace(destination)


def require_space(folder: Path, size: int) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise SpeccError(
            f"the disk is full: the weights need {size / 1e6:,.1f} MB, and "
            f"{free / 1e6:,.1f} MB are free; make room or choose another -o"
        )


@contextmanager
def staged_bundle(destination: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` if the block succeeds."""
    destination = destination.resolve()
    _require_replaceable(destination)
    with scratch_beside(destination) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        _require_replaceable(destination)  # minutes may have passed
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)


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
