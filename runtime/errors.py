import logging
from pathlib import Path


class SpeccError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class PromptTooLongError(SpeccError):
    """A chat can go on without its oldest turns."""


class QueueFullError(SpeccError):
    """The same request may succeed later."""


class RequestFailedError(SpeccError):
    """A request could not go on. The model, and all other requests, can."""


class UnknownOptionError(SpeccError, TypeError):
    """Python raises a TypeError for an unknown keyword, and some callers expect one."""


class UnavailableError(SpeccError):
    """The model has been closed, or its engine has failed."""


class DamagedError(SpeccError):
    """A bundle's file is not as it was written. The cache mends that, so it needs no remedy."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause}; copy or compile the bundle again"


def damaged(path: Path, how: str) -> SpeccError:
    return DamagedError(f"{path} {how}")


def as_failure(error: BaseException) -> SpeccError:
    """A new error, since the old one's traceback would keep the request's memory."""
    if isinstance(error, SpeccError):
        return type(error)(*error.args)
    logging.getLogger("specc").error("a request failed", exc_info=error)
    return RequestFailedError(f"the request failed ({error!r:.300}); please report it")


def non_finite_logits() -> RequestFailedError:
    return RequestFailedError(
        "the model gave NaN or infinite logits for this text; its numbers overflow, so compile it "
        "with wider --weights, or check the checkpoint"
    )
