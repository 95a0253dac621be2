"""Runs many requests' work side by side, so that they share each call of an engine.

A request's work is a task: a generator that yields the rows that it needs run, and is sent their
scores. It is written as if it were alone.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeVar

from specc.runtime.engines.base import Candidates, Features, Logits, Scores, Segment
from specc.runtime.execution.runner import Runner
from specc.runtime.limits import MAX_SEQUENCES, PREFILL_CHUNK

# Calls of one turn go together, and the lowest turn goes first. It is a level of the trees, and a
# drafter's name.
Turn = tuple[float, str]
TARGETS_TURN: Turn = (math.inf, "")


class Call(NamedTuple):
    turn: Turn
    runner: Runner
    segment: Segment


Key = TypeVar("Key")
Outcome = TypeVar("Outcome")
# Scores last until the task's next yield.
Task = Generator[Call, Scores, Outcome]


def run_together(tasks: Mapping[Key, Task[Outcome]]) -> dict[Key, Outcome | Exception]:
    """What a task raises is its outcome, and the others go on. Only an engine's fault is raised."""
    outcomes: dict[Key, Outcome | Exception] = {}
    calls: dict[Key, Call] = {}

    def resume(key: Key, scores: Scores | None) -> None:
        try:
            calls[key] = next(tasks[key]) if scores is None else tasks[key].send(scores)
        except StopIteration as end:
            outcomes[key] = end.value
        except Exception as error:
            outcomes[key] = error

    def run(group: Mapping[Key, Call]) -> None:
        runner = next(iter(group.values())).runner
        scores = runner.run(*(call.segment for call in group.values()))
        top_k, first = cache(scores.top_k), 0
        for key, call in group.items():
            resume(key, _OwnScores(scores, top_k, range(first, first + call.segment.scored)))
            first += call.segment.scored

    for key in tasks:
        resume(key, None)
    while calls:
        run({key: calls.pop(key) for key in list(_next_group(calls))})
    return outcomes


def _next_group(calls: Mapping[Key, Call]) -> Iterator[Key]:
    """As many calls of the lowest turn as an engine takes at once."""
    turn = min(call.turn for call in calls.values())
    due = [key for key, call in calls.items() if call.turn == turn]
    rows = moves = 0
    for count, key in enumerate(due[:MAX_SEQUENCES]):
        rows += len(calls[key].segment.tokens)
        moves += len(calls[key].segment.moves)
        if count and max(rows, moves) > calls[key].runner.tree_nodes + PREFILL_CHUNK:
            return
        yield key


class _OwnScores:
    """One task's rows of a call's scores. The top k are found once, for all the tasks."""

    def __init__(
        self, scores: Scores, top_k: Callable[[int, int], list[Candidates]], rows: range
    ) -> None:
        self._scores = scores
        self._top_k = top_k
        self._rows = rows

    def argmax(self, index: int) -> int:
        return self._scores.argmax(self._rows[index])

    def top_k(self, k: int, vocab_size: int) -> list[Candidates]:
        return self._top_k(k, vocab_size)[self._rows.start : self._rows.stop]

    def row(self, index: int) -> Logits:
        return self._scores.row(self._rows[index])

    def features(self) -> Features:
        """A draft head's, which has them for its scored rows."""
        return self._scores.features()[self._rows.start : self._rows.stop]
