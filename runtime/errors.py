from pathlib import Path


class SpeccError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class QueueFullError(SpeccError):
    """The same request may succeed later."""


class UnavailableError(SpeccError):
    """The model has been closed, or its engine has failed."""


def damaged(path: Path, how: str) -> SpeccError:
    return SpeccError(f"{path} {how}; copy or compile the bundle again")
