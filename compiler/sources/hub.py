"""Finds a checkpoint's folder: on disk, or on the Hugging Face hub."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from specc.compiler.sources.shards import WHOLE_FILE, read_index, shard_names
from specc.runtime.errors import SpeccError
from specc.runtime.store.hub import REPOSITORY
from specc.runtime.store.recipe import SETTINGS_FILES, SHARD_INDEX

CACHE = Path(constants.HF_HUB_CACHE)
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_SMALL_FILES = [*SETTINGS_FILES, SHARD_INDEX]
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def checkpoint_folder(source: str, with_weights: bool, revision: str | None = None) -> Path:
    """Returns a checkpoint's folder, whose name is its commit if it is from the hub.

    The weights are downloaded only when they are asked for, so that a refusal can come first.
    """
    if Path(source).exists():
        refuse_revision(source, revision)
        if Path(source).is_dir():
            return Path(source)
        raise SpeccError(f"{source} is a file; give its checkpoint folder, or an .onnx file")
    if not REPOSITORY.fullmatch(source):
        raise SpeccError(f"there is no folder {source}; give a checkpoint folder or a hub name")
    with explaining_errors(source, revision):
        with disable_progress_bars():
            commit = _commit(source, revision)
            folder = Path(snapshot_download(source, revision=commit, allow_patterns=_SMALL_FILES))
        if with_weights:
            patterns = _weight_patterns(source, folder)
            snapshot_download(source, revision=folder.name, allow_patterns=patterns)
    return folder


def adapter_file(source: str, folder: Path) -> Path:
    """Fetches only the adapter's own weights, though a whole model may lie beside them."""
    if not Path(source).is_dir():
        with explaining_errors(source, folder.name):
            snapshot_download(source, revision=folder.name, allow_patterns=_ADAPTER_WEIGHTS)
    return folder / _ADAPTER_WEIGHTS


def tensors_to_fetch(source: str, folder: Path) -> list[str]:
    """Returns the tensors' names in a hub model's index, unless its weights are here already."""
    shards, index = _shards(source, folder), read_index(folder)
    if {*shards} != {*index.values()} or all((folder / name).is_file() for name in shards):
        return []
    return [*index]


def _weight_patterns(source: str, folder: Path) -> list[str]:
    return [*map(glob.escape, _shards(source, folder)), _ADAPTER_WEIGHTS]


def _shards(source: str, folder: Path) -> list[str]:
    """Returns the weights' files. It asks the hub only if the index names one that is not here."""
    listed = sorted({*read_index(folder).values()})
    if all((folder / name).is_file() for name in listed):
        return listed or [WHOLE_FILE]
    try:
        held = set(list_repo_files(source, revision=folder.name))
    except Exception:  # The hub's client raises its HTTP library's errors too.
        return shard_names(folder, lambda name: (folder / name).is_file())
    shards = shard_names(folder, held.__contains__)
    if missing := sorted({*shards} - held):
        raise SpeccError(f"the index of {source} names {missing[0]}, which the hub does not hold")
    return shards


def weights_to_fetch(source: str, folder: Path) -> int:
    """Returns the bytes to download, or 0 if the hub cannot be asked. A download then says why."""
    patterns = _weight_patterns(source, folder)
    try:
        with disable_progress_bars():
            files = snapshot_download(
                source, revision=folder.name, allow_patterns=patterns, dry_run=True
            )
    except Exception:  # The hub's client raises its HTTP library's errors too.
        return 0
    return sum(file.file_size or 0 for file in files if file.will_download)


def nearest_folder(path: Path) -> Path:
    return next(filter(Path.exists, (path.absolute(), *path.absolute().parents)))


def name_and_revision(source: str, folder: Path) -> tuple[str, str | None]:
    return (folder.resolve().name, None) if Path(source).is_dir() else (source, folder.name)


def refuse_revision(path: str, revision: str | None) -> None:
    if revision is not None:
        raise SpeccError(f"--revision is for a model on the hub, and {path} is on the disk")


def _commit(source: str, revision: str | None) -> str | None:
    """Returns the config's commit, as transformers does: a mirror's index may be ahead of it."""
    try:
        return Path(hf_hub_download(source, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # An adapter has no config.json.
        return revision


@contextmanager
def explaining_errors(source: str, revision: str | None) -> Iterator[None]:
    """Turns a failure to fetch from the hub into an error that gives the remedy."""
    try:
        yield
    except SpeccError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        reason = getattr(error, "server_message", None) or str(error) or type(error).__name__
        reason = f"{' '.join(reason.split()):.500}"
        if isinstance(error, GatedRepoError):
            what = f"is gated ({reason}); ask for access on its page on the hub, and {_LOG_IN}"
        elif isinstance(error, RevisionNotFoundError):
            what = f"has no revision {revision!r} ({reason})"
        elif isinstance(error, RepositoryNotFoundError):
            what = (
                f"is not a folder, and the hub does not show it ({reason}); check the name, "
                f"and if it is private, {_LOG_IN}"
            )
        else:
            what = (
                f"is not a folder, and fetching it from the hub failed ({reason}); "
                "check the name, your access and the connection"
            )
        raise SpeccError(f"{source} {what}") from error
