"""Keeps plans and timing caches: in the bundle, or in the user's cache if that is read-only."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from specc.runtime.bundle.manifest import PLANS_FOLDER, Manifest, ModelEntry
from specc.runtime.system import cache_folder, map_file, write_atomically

Loaded = TypeVar("Loaded")
_log = logging.getLogger("specc")


class PlanStore:
    def __init__(self, bundle: Path, manifest: Manifest, platform: str) -> None:
        """`platform` names the GPU and the TensorRT version, to which a plan is tied."""
        self._folders = (bundle / PLANS_FOLDER, cache_folder() / PLANS_FOLDER)
        self._files = manifest.files
        self._platform = platform

    def load(
        self,
        model: ModelEntry,
        settings: object,
        build: Callable[[bytes], tuple[Any, bytes]],
        read: Callable[[Any], Loaded | None],
    ) -> Loaded | None:
        """Reads the plan for this model and these settings, and builds it first if none loads."""
        key = _digest(
            self._platform, settings, self._files[model.graph], self._files[model.weights]
        )
        name = f"{Path(model.graph).parent.name}-{key}.plan"
        cause = f"{model.name} has no plan"
        for path in self._existing(name):
            if (loaded := read(map_file(path).data)) is not None:
                return loaded
            cause = f"{path} does not load as a plan"

        _log.warning("%s for %s; building one, which can take minutes", cause, self._platform)
        timings_name = f"timings-{_digest(self._platform)}.cache"
        plan, timings = build(next(map(Path.read_bytes, self._existing(timings_name)), b""))
        self._save(timings_name, timings)
        self._save(name, plan)
        return read(plan)

    def _existing(self, name: str) -> list[Path]:
        paths = (folder / name for folder in self._folders)
        return [path for path in paths if os.access(path, os.R_OK) and path.stat().st_size]

    def _save(self, name: str, content: Any) -> None:
        for folder in self._folders:
            try:
                write_atomically(folder / name, content)
                return
            except OSError as error:
                cause = error.strerror
        _log.warning("Cannot keep %s (%s), so the next load will build it again", name, cause)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
