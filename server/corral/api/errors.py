"""Every failure, in OpenAI's error shape."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from corral import errors
from corral.api.http import Json
from corral.errors import CorralError
from corral.validation import first_problem

_STATUSES: dict[type[CorralError], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.TooLarge: 413,
    errors.Unavailable: 503,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(TypedDict):
    error: ErrorDetail


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request is at fault; `param` names the field."},
    "5XX": {"model": Error, "description": "503 while a model loads or after its worker stopped."},
}


def error_body(error: CorralError, status: int | None = None) -> Error:
    status = status or _STATUSES.get(type(error), 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def error_response(
    error: CorralError, status: int | None = None, headers: Mapping[str, str] | None = None
) -> Json:
    status = status or _STATUSES.get(type(error), 500)
    return Json(error_body(error, status), status, headers or _HEADERS.get(status))


async def handle_error(request: Request, error: Exception) -> Json:
    match error:
        case CorralError():
            return error_response(error)
        case RequestValidationError():
            located = [{**found, "loc": found["loc"][1:] or ("body",)} for found in error.errors()]
            param, problem = first_problem(located, error.body)
            message = f"{param or 'body'}: {problem}."
            return error_response(errors.InvalidRequest(message, param=param or None))
        case HTTPException(status_code=404 | 405):
            message = f"There is no route {request.method} {request.url.path}. /docs lists them."
            return error_response(CorralError(message), error.status_code, error.headers)
        case HTTPException():
            return error_response(CorralError(error.detail), error.status_code)
    return error_response(CorralError("The server failed. Its log says why."))
