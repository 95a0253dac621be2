"""Waits for a collective, so that the process can end cleanly right after it.

A Gloo worker lets go of a collective some time after it has reported it done. As the last owner it
would take the GIL to free the tensors, and if the interpreter ends just then, the process aborts.
So the latest collectives have a second owner.
"""

from collections import deque

from torch import distributed

_latest: deque[distributed.Work] = deque(maxlen=16)


def complete(collective: distributed.Work) -> None:
    """Waits for the handle that a collective returns with `async_op=True`."""
    _latest.append(collective)
    collective.wait()
