"""Finds stop strings in text that is still growing."""

from collections.abc import Sequence


def find_stop(text: str, stops: Sequence[str], start: int) -> int | None:
    return min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)


def partial_stop_length(text: str, stops: Sequence[str]) -> int:
    """The longest end of the text that could still become a stop string."""
    starts = (stop[:n] for stop in stops for n in range(1, min(len(stop), len(text) + 1)))
    return max((len(start) for start in starts if text.endswith(start)), default=0)
