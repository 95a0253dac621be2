"""Finds the bundle for whatever the user has named: a bundle itself, or a SOURCE in the cache."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from specc.runtime.engines.backends import gpu_index
from specc.runtime.engines.cpu.library import checked_threads
from specc.runtime.engines.cuda.requirements import require_driver
from specc.runtime.engines.memory import parse_budget
from specc.runtime.errors import SpeccError
from specc.runtime.options import Hardware
from specc.runtime.store.recipe import Announce, Location, Recipe, is_source
from specc.runtime.store.refreshing import Found, Refresh


@dataclass(frozen=True)
class ModelChoice:
    """A bundle, or a SOURCE with the settings to compile it."""

    name: Location
    draft: Location | Sequence[Location] = ()
    no_draft: bool = False
    revision: str | None = None
    weights: str | None = None

    def locate(self, hardware: Hardware, announce: Announce, warn: Announce | None = None) -> Path:
        """Returns the bundle's path, compiling it if needed. `warn` is told if it may be stale."""
        if not is_source(self.name):
            settings = ("draft", "no_draft", "revision", "weights")
            if (given := [*filter(vars(self).get, settings)]) and Path(self.name).exists():
                raise SpeccError(f"{self.name} is compiled already, so it takes no {given[0]}")
            return Path(self.name)
        recipe = self._recipe(hardware)
        if recipe.key not in self._found:
            streams = hardware.memory_budget is not None
            self._found[recipe.key] = Refresh(recipe, streams, announce).run()
        bundle, record, warning = self._found[recipe.key]
        if warning:
            (warn or announce)(warning)
        if commit := bundle.manifest.target.revision:
            announce(f"Using {recipe.source} at commit {commit}")
        announce(record.drafting)
        bundle.offer()
        return bundle.path

    @cached_property
    def _found(self) -> dict[str, Found]:
        """The bundles found so far, so that a command asks the hub and the disk only once."""
        return {}

    def _recipe(self, hardware: Hardware) -> Recipe:
        checked_threads(hardware.threads)  # Bad values are refused before minutes of compiling.
        parse_budget(hardware.memory_budget)
        if on_gpu := gpu_index(hardware.device) is not None:
            require_driver()
        return Recipe(
            source=os.fspath(self.name),
            drafts=as_names(self.draft),
            no_draft=bool(self.no_draft),
            revision=self.revision,
            weights=self.weights,
            backend="torch" if on_gpu else "onnxruntime",
        )


def as_names(draft: Location | Sequence[Location] | None) -> list[str]:
    names = draft if isinstance(draft, list | tuple) else [] if draft is None else [draft]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise SpeccError(f"draft must be a name or a path, or a list of them, not {draft!r:.40}")
    return [os.fspath(name) for name in names if isinstance(name, str | os.PathLike)]
