"""Finds a checkpoint's folder: on disk, or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from specc.runtime.errors import SpeccError
from specc.runtime.store.hub import GGUF_ON_HUB as GGUF_ON_HUB
from specc.runtime.store.hub import REPOSITORY
from specc.runtime.store.recipe import SETTINGS_FILES

CACHE = Path(constants.HF_HUB_CACHE)
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors.index.json"]
_WEIGHT_FILES += ["adapter_model.safetensors"]
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def checkpoint_folder(source: str, with_weights: bool, revision: str | None = None) -> Path:
    """A hub model's weights are fetched only when asked for, so that a refusal comes first.

    The name of a hub model's folder is its commit.
    """
    if Path(source).exists():
        refuse_revision(source, revision)
        if Path(source).is_dir():
            return Path(source)
        raise SpeccError(f"{source} is a file; give its checkpoint folder, or an .onnx file")
    if not REPOSITORY.fullmatch(source):
        raise SpeccError(f"there is no folder {source}; give a checkpoint folder or a hub name")
    try:
        with disable_progress_bars():
            commit = _commit(source, revision)
            folder = snapshot_download(source, revision=commit, allow_patterns=SETTINGS_FILES)
        if with_weights:
            snapshot_download(source, revision=Path(folder).name, allow_patterns=_WEIGHT_FILES)
        return Path(folder)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise refusal(source, revision, error) from error


def weights_to_fetch(source: str, commit: str) -> int:
    """In bytes. It is 0 if the hub cannot be asked, and a download would then say why."""
    try:
        with disable_progress_bars():
            files = snapshot_download(
                source, revision=commit, allow_patterns=_WEIGHT_FILES, dry_run=True
            )
    except Exception:  # the hub's client raises its HTTP library's errors too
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
    """That of the config, as in transformers: a mirror's index may be ahead of its files."""
    try:
        return Path(hf_hub_download(source, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # as with an adapter
        return revision


def refusal(source: str, revision: str | None, error: Exception) -> SpeccError:
    reason = getattr(error, "server_message", None) or str(error) or type(error).__name__
    reason = f"{' '.join(reason.split()):.500}"
    if isinstance(error, GatedRepoError):
        return SpeccError(
            f"{source} is gated ({reason}); ask for access on its page on the hub, and {_LOG_IN}"
        )
    if isinstance(error, RevisionNotFoundError):
        return SpeccError(f"{source} has no revision {revision!r} ({reason})")
    if isinstance(error, RepositoryNotFoundError):
        return SpeccError(
            f"{source} is not a folder, and the hub does not show it ({reason}); check the name, "
            f"and if it is private, {_LOG_IN}"
        )
    return SpeccError(
        f"{source} is not a folder, and fetching it from the hub failed ({reason}); "
        "check the name, your access and the connection"
    )
