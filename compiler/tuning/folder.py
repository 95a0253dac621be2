"""Locks a run's folder, and keeps the target's answers there so that a killed run can resume."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specc.runtime.errors import SpeccError
from specc.runtime.system import write_atomically

_RUN, _ANSWERS = "run.json", "answers.jsonl"


@dataclass(frozen=True, kw_only=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    # These are the target's likeliest tokens at each position of the answer.
    top_tokens: list[list[int]]
    top_probabilities: list[list[float]]


class RunFolder:
    """The first line of answers.jsonl says what was asked, so a new run can take a copy of it."""

    def __init__(self, path: Path, asked: Mapping[str, Any], trained: Mapping[str, Any]) -> None:
        self.path = path
        self._run: dict[str, Any] = {**asked, **trained}
        found = {file.name for file in path.iterdir() if not file.name.startswith(".")}
        if _RUN not in found and found - {_ANSWERS}:
            raise SpeccError(f"{path} is not empty, and is no run of specc tune; choose another -o")
        if _RUN in found:
            self._run = self._require_same(_RUN, self._run)
        if _ANSWERS in found:
            self._require_same(_ANSWERS, asked)
        else:
            self.write(_ANSWERS, asked)
        self.write(_RUN, self._run)

    @property
    def has_all_answers(self) -> bool:
        return "answers" in self._run

    def read_answers(self) -> list[Answer]:
        path = self.path / _ANSWERS
        _, *lines, unfinished = path.read_bytes().split(b"\n")
        os.truncate(path, path.stat().st_size - len(unfinished))
        try:
            answers = [Answer(**json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError) as error:
            raise SpeccError(f"{path} is damaged ({error}); choose another -o") from error
        if self._run.get("answers", len(answers)) != len(answers):
            raise SpeccError(f"{path} has changed since the tuning began; choose another -o")
        return answers

    def add_answer(self, answer: Answer) -> None:
        with (self.path / _ANSWERS).open("a") as file:
            file.write(json.dumps(asdict(answer), separators=(",", ":")) + "\n")

    def close_answers(self, count: int) -> None:
        """From here on the samples are fixed, even if time ran out before the last prompt."""
        self._run["answers"] = count
        self.write(_RUN, self._run)

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_atomically(self.path / name, f"{json.dumps(content)}\n".encode())

    def _require_same(self, name: str, expected: Mapping[str, Any]) -> dict[str, Any]:
        with (self.path / name).open("rb") as file:
            try:
                found = dict(json.loads(file.readline()))
            except (ValueError, TypeError, RecursionError):
                found = {}
        for key, value in expected.items():
            if key not in found or found[key] != value:
                raise SpeccError(
                    f"{self.path} belongs to a run with another {key}; choose another -o"
                )
        return found


@contextmanager
def locked(path: Path) -> Iterator[None]:
    if path.exists() and not path.is_dir():
        raise SpeccError(f"{path} is a file; choose another -o")
    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise SpeccError(f"another run is using {path}; wait, or choose another -o") from None
    try:
        yield
    finally:
        (path / ".lock").unlink(missing_ok=True)  # The folder may belong to someone else.
        lock.release()
