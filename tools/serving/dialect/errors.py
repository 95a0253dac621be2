"""Gives each error its HTTP status and OpenAI's code."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specc.runtime import SpeccError
from specc.runtime.errors import (
    PromptTooLongError,
    QueueFullError,
    RequestFailedError,
    UnavailableError,
)

TOO_LONG = "context_length_exceeded"  # Clients shorten a chat when they see it.
_CLIENT_GONE = 499  # Only the log and the metrics show this status, since the client has gone.


class ApiError(SpeccError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), TOO_LONG)
        case QueueFullError():
            return ApiError(429, str(error), "queue_full")
        case UnavailableError():
            return ApiError(503, str(error), "engine_unavailable")
        case RequestFailedError():
            return ApiError(500, str(error), "request_failed")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case ClientDisconnect():
            return ApiError(_CLIENT_GONE, "the client has gone")
    return ApiError(400, str(error), "invalid_value")
