"""The HTTP status of each failure, and OpenAI's shape for it, which is the default."""

from typing_extensions import TypedDict

from corral import errors
from corral.errors import CorralError

_STATUSES: dict[type[CorralError], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.TooSlow: 408,
    errors.TooLarge: 413,
    errors.UnsupportedEncoding: 415,
    errors.Busy: 429,
    errors.Unavailable: 503,
}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


def status_of(error: CorralError) -> int:
    return _STATUSES.get(type(error), 500)


def error_body(error: CorralError, status: int) -> Error:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
