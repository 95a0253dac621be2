"""Runs many requests' work side by side, so that they share each call of an engine.

A request's work is a task: a generator that yields the rows that it needs run, and is sent their
scores. It is written as if it were alone.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from specc.runtime.engines.base import Segment
from specc.runtime.engines.scores import Candidates, Features, Logits, Scores
from specc.runtime.execution.runner import Runner
from specc.runtime.results import TokenLogprobs

# A turn is a tree level and a drafter's name. Calls of one turn are batched, the lowest turn first.
Turn = tuple[float, str]
TARGETS_TURN: Turn = (math.inf, "")


class Call(NamedTuple):
    turn: Turn
    runner: Runner
    segment: Segment


Key = TypeVar("Key")
Outcome = TypeVar("Outcome")
# The scores that a task is sent are valid until its next yield.
Task = Generator[Call, Scores, Outcome]
_Found = dict[tuple[int, int], list[Candidates]]  # The results of `top_k`, by its arguments.


class Rider(Protocol):
    """Rows that a GPU lays out by itself. They share the first of a step's calls of the target."""

    @property
    def sequences(self) -> int: ...

    def start(self, *segments: Segment) -> Callable[[], Scores]: ...


class MicroBatch(Generic[Key, Outcome]):
    """Runs tasks until they all wait for the target, and starts the target's calls.

    What a task raises is its outcome, and the others go on. Only an engine's fault is raised.
    A task that is closed in the meantime gets the outcome None.
    """

    def __init__(self, tasks: Mapping[Key, Task[Outcome]], rider: Rider | None = None) -> None:
        self.tasks = tasks
        self._outcomes: dict[Key, Outcome | Exception] = {}
        self._calls: dict[Key, Call] = {}
        for key in tasks:
            self._resume(key, None)
        while any(call.turn < TARGETS_TURN for call in self._calls.values()):
            self._deliver(*self._start_group())
        self._started = []
        if rider and self._calls:
            self._started.append(self._start_group(rider))
        elif rider:
            rider.start()
        while self._calls:
            self._started.append(self._start_group())

    def finish(self) -> dict[Key, Outcome | Exception]:
        for group, finish in self._started:
            self._deliver(group, finish)
        while self._calls:
            self._deliver(*self._start_group())
        return self._outcomes

    def _resume(self, key: Key, scores: Scores | None) -> None:
        try:
            task = self.tasks[key]
            self._calls[key] = next(task) if scores is None else task.send(scores)
        except StopIteration as end:
            self._outcomes[key] = end.value
        except Exception as error:
            self._outcomes[key] = error

    def _start_group(
        self, rider: Rider | None = None
    ) -> tuple[dict[Key, Call], Callable[[], Scores]]:
        keys = [*_next_group(self._calls, rider.sequences if rider else 0)]
        group = {key: self._calls.pop(key) for key in keys}
        runner = rider or group[keys[0]].runner
        return group, runner.start(*(call.segment for call in group.values()))

    def _deliver(self, group: Mapping[Key, Call], finish: Callable[[], Scores]) -> None:
        scores = finish()
        found: _Found = {}
        first = 0
        for key, call in group.items():
            self._resume(key, _OwnScores(scores, found, range(first, first + call.segment.scored)))
            first += call.segment.scored


def _next_group(calls: Mapping[Key, Call], rows: int) -> Iterator[Key]:
    """Yields as many calls of the lowest turn as the engine takes in one pass, beside `rows`."""
    turn, runner, _ = min(calls.values(), key=lambda call: call.turn)
    due, moves = [key for key, call in calls.items() if call.turn == turn], 0
    for count, key in enumerate(due[: runner.limits.sequences]):
        rows += len(calls[key].segment.tokens)
        moves += len(calls[key].segment.moves)
        if count and max(rows, moves) > runner.limits.rows:
            return
        yield key


class _OwnScores:
    """One task's rows of a call's scores. The top k are found once, for all the tasks."""

    def __init__(self, scores: Scores, found: _Found, rows: range) -> None:
        self._scores = scores
        self._found = found
        self._rows = rows

    def argmax(self, index: int) -> int:
        return self._scores.argmax(self._rows[index])

    def drawn(self, index: int) -> int:
        return self._scores.drawn(self._rows[index])

    def support_probabilities(self, index: int) -> NDArray[np.float32]:
        return self._scores.support_probabilities(self._rows[index])

    def logprobs(
        self, rows: Sequence[int], tokens: Sequence[int], count: int
    ) -> list[TokenLogprobs]:
        return self._scores.logprobs([self._rows[row] for row in rows], tokens, count)

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        if (k, vocab_size) not in self._found:
            self._found[k, vocab_size] = self._scores.top_k(k, vocab_size)
        return self._found[k, vocab_size][self._rows.start : self._rows.stop]

    def row(self, index: int) -> Logits:
        return self._scores.row(self._rows[index])

    def features(self) -> Features:
        """Only a draft head's task calls this. A head gives features for its scored rows."""
        return self._scores.features()[self._rows.start : self._rows.stop]
