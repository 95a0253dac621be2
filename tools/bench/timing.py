"""Has the rivals of a benchmark take turns, so that a machine's drift affects them all alike."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import median
from time import perf_counter
from typing import TypeVar

Rival = TypeVar("Rival")
Timer = Callable[[], float]  # It does some work once, and returns the seconds that it took.


def rotations(rivals: Iterable[Rival]) -> Iterator[list[Rival]]:
    """Yields the rivals' order for each round, so that none always runs first."""
    order = deque(rivals)
    while True:
        yield list(order)
        order.rotate()


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = perf_counter()
    work(*arguments)
    return perf_counter() - start


def time_in_turns(timers: Mapping[Rival, Timer], rounds: int) -> dict[Rival, Sequence[float]]:
    """Returns each timer's seconds in every round. None runs twice in a row, on warm caches."""
    turns = [[timer() for timer in timers.values()] for _ in range(rounds)]
    return dict(zip(timers, zip(*turns, strict=True), strict=True))


def medians_in_turns(timers: Mapping[Rival, Timer], rounds: int) -> dict[Rival, float]:
    return {name: median(seconds) for name, seconds in time_in_turns(timers, rounds).items()}


def against_first(timers: Mapping[Rival, Timer], rounds: int, form: str) -> Iterator[list[str]]:
    """Yields a table's rows: a timer's name, its median in ms, and its ratio to the first's."""
    seconds = time_in_turns(timers, rounds)
    first = next(iter(seconds.values()))
    for name, own in seconds.items():
        ratio = median(each / base for each, base in zip(own, first, strict=True))
        yield [str(name), f"{median(own) * 1e3:.1f}", format(ratio, form)]
