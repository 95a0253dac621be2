"""Shows the progress of a plan's build, and lets Ctrl-C stop it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

Built = TypeVar("Built")


class BuildProgress:
    """Implements TensorRT's IProgressMonitor, whose methods TensorRT calls from any thread."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._bars: dict[str, tqdm[Any]] = {}
        self._stopped = False

    def watch(self, build: Callable[[], Built]) -> Built:
        """Builds on another thread, since TensorRT swallows what is raised in its callbacks."""
        with ThreadPoolExecutor(1, "specc-plan") as thread:
            try:
                return thread.submit(build).result()
            finally:
                self._stopped = True

    def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
        title = phase_name if parent_phase else f"{self._label}: {phase_name}"
        self._bars[phase_name] = tqdm(desc=title, total=num_steps, leave=False, disable=None)

    def step_complete(self, phase_name: str, step: int) -> bool:
        """Returns whether to go on."""
        self._bars[phase_name].update()
        return not self._stopped

    def phase_finish(self, phase_name: str) -> None:
        self._bars.pop(phase_name).close()
