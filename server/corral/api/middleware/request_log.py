"""Giving each request an id, a line in the log and its place in the metrics."""

import logging
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.api.core.routing import CONTEXT_KEY
from corral.api.middleware.error_handler import error_response
from corral.errors import CorralError
from corral.service import RequestContext
from corral.service.status.metrics import request_ended
from corral.service.status.timeline import Timeline

_CLIENT_LEFT = 499
"""This is the status that nginx logs when a client leaves before its reply has ended."""
_PROBES = {"/health", "/metrics", "/status", "/models", "/v1/devices", "/console/{path:path}"}
# The console asks for these every second or more often.
_PROBES |= {"/console/markdown", "/models/overview", "/status/batches", "/usage"}
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")

_log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        scope[CONTEXT_KEY] = context = RequestContext(request_id)
        status, finished = None, False

        async def watch(message: Message) -> None:
            nonlocal status, finished
            if message["type"] == "http.response.start":
                status, name = message["status"], context.id.encode()
                # OpenAI's SDKs read the first of these, and Anthropic's the second.
                ids = (b"x-request-id", name), (b"request-id", name)
                message["headers"] = [*message["headers"], *ids]
            else:
                finished = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            _log.exception("Request %s failed", context.id)
            if status is None:
                error = CorralError(f"The server failed. Its log says why, under {context.id}.")
                await error_response(scope, error)(scope, receive, watch)
            status, finished = 500, True
        finally:
            _record(scope, context, status if status and finished else _CLIENT_LEFT)


def _record(scope: Scope, context: RequestContext, status: int) -> None:
    route, seconds = _route(scope), context.seconds
    request_ended(str(context.log_fields.get("model", "")), route, status, seconds)
    level = logging.DEBUG if route in _PROBES and status < 400 else logging.INFO
    if _log.isEnabledFor(level):
        fields = {"id": context.id, "method": scope["method"], "route": route, "status": status}
        fields |= {"ms": round(seconds * 1e3, 1), **context.log_fields}
        fields |= {name: round(ms) for name, ms in _times(context.timeline, seconds * 1e3).items()}
        line = " ".join([f"{name}={value}" for name, value in fields.items()])
        _log.log(level, line, extra={"fields": fields})


def _times(timeline: Timeline, now: float) -> dict[str, float]:
    """Where the time went, if the request asked for a model."""
    phases = timeline.phases(now)._asdict() if timeline.load_ms else {}
    return phases | ({"first_token_ms": at} if (at := timeline.first_token_at) else {})


def _route(scope: Scope) -> str:
    """The route's pattern, since a client's path may hold a key or make endless metric labels."""
    if "route" not in scope:
        return "none"
    route: str = scope["route"].path if scope.get("path_params") else scope["path"].rstrip()
    return route
