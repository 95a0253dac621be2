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
        case PromptTooLongError():  # Clients shorten a chat at this code, or at these first words.
            return ApiError(400, f"prompt is too long: {error}", "context_length_exceeded")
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
