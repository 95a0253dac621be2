"""Finds the files that hold a checkpoint's tensors, from its index."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

from specc.compiler.sources.files import read_json
from specc.runtime.errors import SpeccError
from specc.runtime.store.recipe import SHARD_INDEX

WHOLE_FILE = "model.safetensors"


def read_index(folder: Path) -> dict[str, str]:
    """Maps each tensor to its shard. The result is empty if there is no index."""
    path = folder / SHARD_INDEX
    shards = read_json(path).get("weight_map", {})
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise SpeccError(f"the weight_map in {path} does not name files; download it again")
    for shard in {*shards.values()}:
        if any(
            kind(shard).anchor or ".." in kind(shard).parts
            for kind in (PurePosixPath, PureWindowsPath)
        ):
            raise SpeccError(f"the index in {folder} names {shard}, which is outside that folder")
    return shards


def shard_names(folder: Path, exists: Callable[[str], bool]) -> list[str]:
    """Returns the weights' files. As in transformers, model.safetensors wins over a stale index.

    An index that names that file is not stale: it adds other files, as for an MTP head.
    """
    shards = sorted({*read_index(folder).values()})
    if exists(WHOLE_FILE) and not (WHOLE_FILE in shards and all(map(exists, shards))):
        return [WHOLE_FILE]
    return shards
