"""Turning every failure into a response in the dialect that was spoken."""

import math
from collections.abc import Mapping

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from corral.api.core import Json
from corral.api.core.errors import status_of
from corral.api.core.routing import context_of
from corral.api.dialects import dialect_of
from corral.api.middleware.bodies import DECODERS
from corral.config.validation import first_problem
from corral.errors import CorralError, InvalidRequest

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    415: {"accept-encoding": ", ".join(DECODERS)},
    503: {"retry-after": "1"},
}


def error_response(
    scope: Scope,
    error: CorralError,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    status = status or status_of(error)
    (context := context_of(scope)).failed(error)
    if status == 429:
        seconds = context.limits.seconds_until_usable if context.limits else 0
        headers = {"retry-after": str(max(math.ceil(seconds), 1))}
    # A `Json` response would wait for a thread if the request was large, and an error must not.
    body = msgspec.json.encode(dialect_of(scope["path"]).error_body(error, status))
    return Response(body, status, headers or _HEADERS.get(status), Json.media_type)


async def handle_error(request: Request, error: Exception) -> Response:
    scope = request.scope
    match error:
        case CorralError():
            return error_response(scope, error)
        case RequestValidationError():
            located = [{**found, "loc": found["loc"][1:] or ("body",)} for found in error.errors()]
            in_body = error.errors()[0]["loc"][0] == "body"
            param, problem = first_problem(
                located, error.body if in_body else {**request.query_params, **request.path_params}
            )
            message = f"{param or 'body'}: {problem}."
            return error_response(scope, InvalidRequest(message, param=param or None))
        case HTTPException(status_code=404 | 405):
            message = f"There is no route {request.method} {scope['path']}. /docs lists them."
            return error_response(scope, CorralError(message), error.status_code, error.headers)
        case HTTPException():
            return error_response(scope, CorralError(error.detail), error.status_code)
        case RecursionError():
            return error_response(scope, InvalidRequest("The request's JSON is nested too deeply."))
    raise error
