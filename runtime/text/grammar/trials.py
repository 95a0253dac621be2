"""Runs `trial.py`, and kills it when a grammar takes too much time or memory, or is abandoned.

llguidance bounds most of its work, but a long chain of rules overflows its stack, and nested
repetitions take seconds. Nothing can interrupt it inside this process.
"""

import json
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from threading import Event, Thread
from time import monotonic

from specc.runtime.limits import MAX_GRAMMAR_BYTES
from specc.runtime.system import child_environment, peak_memory
from specc.runtime.text.grammar.refusals import refusal

_WATCH_SECONDS = 0.002  # A compile can allocate a megabyte in a millisecond.
_START_SECONDS = 60
_TRIVIAL = json.dumps({"grammars": [{"lark_grammar": 'start: "a"'}]})


class TrialTimeoutError(Exception):
    pass


class TrialOverloadError(Exception):
    """The trial took too much memory, or crashed."""


class TrialProcess:
    """A process that starts on demand, and tries one grammar after another. It caches none."""

    def __init__(self) -> None:
        self._process: Popen[bytes] | None = None
        self.stop: Callable[[], object] = lambda: None

    def run(self, grammar: str, seconds: float, is_abandoned: Callable[[], bool]) -> str:
        """Returns the grammar in the form to compile."""
        if self._process is None or self._process.poll() is not None:
            self._start(is_abandoned)
        line = self._ask(grammar, seconds, is_abandoned)
        if error := json.loads(line).get("error"):
            raise refusal(error)
        return line

    def _start(self, is_abandoned: Callable[[], bool]) -> None:
        """Starts the process and waits for it, so that Python's start counts against no grammar."""
        self.stop()
        command = [sys.executable, str(Path(__file__).with_name("trial.py"))]
        process = Popen(command, env=child_environment(), stdin=PIPE, stdout=PIPE, stderr=DEVNULL)
        self._process, self.stop = process, (ending := weakref.finalize(self, _end, process))
        ending.atexit = False  # A thread may still use it. It ends by itself once its input closes.
        try:
            self._ask(_TRIVIAL, _START_SECONDS, is_abandoned)
        except TrialOverloadError:
            raise refusal(
                f"{sys.executable} could not start, or could not import llguidance"
            ) from None

    def _ask(self, grammar: str, seconds: float, is_abandoned: Callable[[], bool]) -> str:
        process = self._process
        assert process and process.stdin and process.stdout
        deadline, answered, peak, is_late = monotonic() + seconds, Event(), 0, False

        def watch() -> None:
            nonlocal peak, is_late
            while not answered.wait(_WATCH_SECONDS):
                peak = max(peak, peak_memory(process.pid))
                is_late = monotonic() >= deadline or is_abandoned()
                if is_late or peak > MAX_GRAMMAR_BYTES:
                    process.kill()
                    return

        (watcher := Thread(target=watch, name="specc-trial", daemon=True)).start()
        line = b""
        with suppress(OSError):  # It has died.
            process.stdin.write(f"{grammar}\n".encode())
            process.stdin.flush()
            line = process.stdout.readline()
        answered.set()
        watcher.join()
        peak, is_whole = max(peak, peak_memory(process.pid)), line.strip() and line.endswith(b"\n")
        # A peak never falls, so the next grammar must not inherit a high one.
        if is_late or not is_whole or peak > MAX_GRAMMAR_BYTES // 2:
            self.stop()
        if peak > MAX_GRAMMAR_BYTES:
            raise TrialOverloadError(f"it takes more than {MAX_GRAMMAR_BYTES >> 20} MiB of memory")
        if is_late:
            raise TrialTimeoutError
        if not is_whole:
            raise TrialOverloadError(
                "compiling it crashed; its rules or references may nest too deeply"
            )
        return line.decode()


def _end(process: "Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # Leaving the block closes its pipes, and waits for it.
        pass
