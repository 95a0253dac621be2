"""Finds the bundle for whatever the user has named, and compiles it once if there is none."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from specc.runtime import extras
from specc.runtime.engines.backends import gpu_index
from specc.runtime.engines.cpu.library import checked_threads
from specc.runtime.engines.cuda.requirements import require_driver
from specc.runtime.engines.memory import parse_budget
from specc.runtime.errors import SpeccError
from specc.runtime.options import Hardware
from specc.runtime.store.entries import BusyError, Entry, Record
from specc.runtime.store.recipe import Location, Recipe, is_source
from specc.runtime.system import child_environment

Announce = Callable[[str], None]


@dataclass(frozen=True)
class ModelChoice:
    """A bundle, or a SOURCE with the settings to compile it."""

    name: Location
    draft: Location | Sequence[Location] = ()
    no_draft: bool = False
    revision: str | None = None
    weights: str | None = None

    def locate(self, hardware: Hardware, announce: Announce) -> Path:
        if not is_source(self.name):
            settings = ("draft", "no_draft", "revision", "weights")
            if (given := [*filter(vars(self).get, settings)]) and Path(self.name).exists():
                raise SpeccError(f"{self.name} is compiled already, so it takes no {given[0]}")
            return Path(self.name)
        recipe = self._recipe(hardware)
        entry, fingerprint = Entry(recipe.key), recipe.fingerprint()

        def usable() -> Record | None:
            record = entry.record
            return record if record and record.fingerprint == fingerprint else None

        if record := usable():
            announce(record.drafting)
            return entry.bundle
        with ExitStack() as held:
            try:
                held.enter_context(entry.locked(wait=False))
            except BusyError:
                announce(f"Waiting for another process, which is compiling {self.name}")
                held.enter_context(entry.locked(wait=True))
            if not usable():
                drafting = _compile(recipe, entry, hardware)
                source = recipe.absolute.source
                entry.finish(Record(source=source, fingerprint=fingerprint, drafting=drafting))
        return entry.bundle

    def _recipe(self, hardware: Hardware) -> Recipe:
        checked_threads(hardware.threads)  # now, rather than after minutes of compiling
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


def _compile(recipe: Recipe, entry: Entry, hardware: Hardware) -> str:
    """In another process, so that this one stays free of torch and of the compiler's memory."""
    for module in ("torch", "transformers", "onnxscript"):
        if not find_spec(module):
            raise extras.missing("compile", f"compiling {recipe.source}", module)
    entry.clear()
    job = json.dumps([asdict(recipe), str(entry.bundle), hardware.memory_budget is not None])
    command = [sys.executable, "-m", "specc.compiler.on_demand", job]
    # Standard input may hold the user's prompts.
    child = Popen(command, env=child_environment(), stdin=DEVNULL, stdout=PIPE)
    try:
        last_line = child.communicate()[0].strip().rpartition(b"\n")[2]
    finally:
        child.terminate()
        if child.wait():
            entry.clear()
    reply = json.loads(last_line) if last_line.startswith(b"{") else {}
    if child.returncode:
        raise SpeccError(
            reply.get("error")
            or f"compiling {recipe.source} ended with status {child.returncode}; "
            "if nothing above says why, the machine may have run out of memory"
        )
    return str(reply["drafting"])
