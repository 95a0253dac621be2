"""The errors that specc raises."""

import logging
from pathlib import Path


class SpeccError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""


class PromptTooLongError(SpeccError):
    """The prompt does not fit in the context. A chat can drop its oldest turns and retry."""


class QueueFullError(SpeccError):
    """The queue is full. The same request may succeed later."""


class RequestFailedError(SpeccError):
    """One request has failed. The model and all other requests go on."""


class UnknownOptionError(SpeccError, TypeError):
    """An option has an unknown name. It is a TypeError too, as for any unknown keyword."""


class UnavailableError(SpeccError):
    """The model has been closed, or its engine has failed."""


class DamagedError(SpeccError):
    """A bundle's file is damaged. `cause` omits the remedy, since the cache mends its own."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}; copy or compile the bundle again"


def damaged(path: Path, how: str) -> SpeccError:
    return DamagedError(f"{path} {how}")


def as_failure(error: BaseException) -> SpeccError:
    """Makes a fresh error to raise, since the old one's traceback keeps the request in memory."""
    if isinstance(error, SpeccError):
        return type(error)(*error.args)
    logging.getLogger("specc").error("a request failed", exc_info=error)
    return RequestFailedError(f"the request failed ({error!r:.300}); please report it")


def non_finite_logits() -> RequestFailedError:
    return RequestFailedError(
        "the model gave NaN or infinite logits for this text; its numbers overflow, so compile it "
        "with wider --weights, or check the checkpoint"
    )
