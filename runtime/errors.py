class SpeccError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""


class QueueFullError(SpeccError):
    """The same request may succeed later."""


class UnavailableError(SpeccError):
    """The model has been closed, or its engine has failed."""
