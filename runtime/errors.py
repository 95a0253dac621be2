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


def damaged(path: Path, how: str) -> SpeccError:
    return SpeccError(f"{path} {how}; copy or compile the bundle again")


def non_finite_logits() -> RequestFailedError:
    return RequestFailedError(
        "the model gave NaN or infinite logits for this text; its numbers overflow, so compile it "
        "with wider --weights, or check the checkpoint"
    )
