"""Refuses a model that the disk or the memory cannot hold, before its weights are downloaded."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specc.compiler.lowering.precision import default_weights, weight_bytes
from specc.compiler.sources import hub
from specc.compiler.sources.checkpoints.checkpoint import CheckpointSource
from specc.compiler.sources.opening import DrafterError, blaming_the_drafter, is_checkpoint
from specc.runtime.errors import SpeccError
from specc.runtime.store.recipe import Recipe
from specc.runtime.system import available_memory


class _Sizes(NamedTuple):
    download: int
    compiled: int


def require_room(recipe: Recipe, drafts: Sequence[str], output: Path, in_memory: bool) -> None:
    """Raises if room is short. A `DrafterError` means that the target alone would fit."""
    sizes = [_sizes(recipe.source, recipe.revision, recipe.weights, recipe.backend)]
    if shortage := _shortage(recipe.source, sizes, output, in_memory):
        raise SpeccError(shortage)
    with blaming_the_drafter():
        sizes += [_sizes(name, None, None, recipe.backend) for name in drafts]
    if shortage := _shortage(f"{recipe.source} with its drafter", sizes, output, in_memory):
        raise DrafterError(shortage)


def _sizes(name: str, revision: str | None, weights: str | None, backend: str) -> _Sizes:
    """Only a checkpoint's config says how large its bundle will be. A draft head is small."""
    if not is_checkpoint(name, revision):
        return _Sizes(0, 0)
    source = CheckpointSource(name, revision)
    weights = weights or default_weights(backend, source)
    download = hub.weights_to_fetch(name, source.folder) if source.revision else 0
    return _Sizes(download, weight_bytes(source.stated, weights))


def _shortage(name: str, sizes: Sequence[_Sizes], output: Path, in_memory: bool) -> str | None:
    download, compiled = map(sum, zip(*sizes, strict=True))
    if in_memory and compiled > (free := available_memory()):
        return (
            f"{name} needs about {compiled / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
            "free; close other programs, or give --weights int4 or a --memory-budget"
        )
    taken: Counter[int] = Counter()  # The key is the disk, since the two folders may share one.
    places = ((hub.CACHE, download, "HF_HOME"), (output, compiled, "SPECC_CACHE"))
    for folder, size, variable in places:
        folder = hub.nearest_folder(folder)
        taken[disk := folder.stat().st_dev] += size
        if taken[disk] > (free := shutil.disk_usage(folder).free):
            return (
                f"{name} needs about {taken[disk] / 1e9:.1f} GB on the disk of {folder}, and "
                f"{free / 1e9:.1f} GB are free; make room, or set {variable} to another disk"
            )
    return None
