"""Answering a line with the app's own route, so that a batch gives just what a request would."""

import asyncio
import logging
from collections.abc import Callable

import msgspec
from fastapi import FastAPI
from fastapi.middleware.asyncexitstack import AsyncExitStackMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import Message

from corral.api.core.errors import error_body
from corral.api.core.routing import CONTEXT_KEY
from corral.api.openai.batches.results import Answer
from corral.api.openai.batches.shapes import new_id
from corral.errors import CorralError
from corral.service.background import Background

_log = logging.getLogger(__name__)


class Calls:
    """The app's middleware is left out, since it deals with connections and their headers."""

    def __init__(self, app: FastAPI, background: Background) -> None:
        self._app, self._background = app, background
        routes = AsyncExitStackMiddleware(app.router)
        self._routes = ExceptionMiddleware(routes, app.exception_handlers)

    async def post(
        self, caller: str, path: str, body: bytes, admitted: Callable[[], None]
    ) -> Answer:
        request_id = new_id("req_")
        reply: Message = {}
        unread: list[Message] = [{"type": "http.request", "body": bytearray(body)}]

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            reply.update(message)  # The first has the status, and the second the whole body.

        scope = {"type": "http", "app": self._app, "method": "POST", "path": path}
        scope |= {"headers": [], "query_string": b""}
        try:
            with self._background.request(request_id, caller, admitted) as context:
                await self._routes(scope | {CONTEXT_KEY: context}, receive, send)
        except Exception:
            _log.exception("Request %s failed", request_id)
            error = CorralError(f"The server failed. Its log says why, under {request_id}.")
            return Answer(500, request_id, msgspec.json.encode(error_body(error, 500)))
        return Answer(reply["status"], request_id, reply["body"])
