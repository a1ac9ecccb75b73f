"""What every route needs: JSON in, JSON or server-sent events out, and the service."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

import msgspec
from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema
from starlette.datastructures import MutableHeaders
from starlette.types import Send

from corral import errors
from corral.api.parsing import fail_fast, parse
from corral.errors import CorralError, InvalidRequest
from corral.service.aside import LARGE_BYTES, aside
from corral.service.service import Service
from corral.service.visit import VISIT

KEEP_ALIVE_SECONDS = 5
"""Of silence in a stream. Proxies and clients give up on one that says nothing for long."""

_MOST_UNKNOWN_FIELDS = 256
_STATUSES: dict[type[CorralError], int] = {
    errors.InvalidRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.TooLarge: 413,
    errors.Busy: 429,
    errors.Unavailable: 503,
}

Unsupported: TypeAlias = Mapping[str, tuple[object, ...]]

_log = logging.getLogger(__name__)
_unknown_fields: set[str] = set()


class Body(BaseModel):
    """A JSON object from a client, in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    unsupported: ClassVar[Unsupported] = {}
    """Fields that corral cannot honour, each with the values that ask for nothing."""
    inert: ClassVar[frozenset[str]] = frozenset()
    """Fields of the API that have no bearing on a reply."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        fail_fast(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}

    def model_post_init(self, _: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                if value not in self.unsupported[name]:
                    message = f"{name} is not supported by this server. Leave it out."
                    raise InvalidRequest(message, param=name, code="unsupported_parameter")
            elif name not in self.inert:
                _note_unknown(name[:64])


def _note_unknown(name: str) -> None:
    """Routers and newer SDKs add fields of their own, so these are no reason to refuse."""
    if name not in _unknown_fields and len(_unknown_fields) < _MOST_UNKNOWN_FIELDS:
        _unknown_fields.add(name)
        _log.warning("Passing over the unknown request field %r", name)


class _ParsedRequest(Request):
    parsed: Any

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever its label, since `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(given: Request) -> Response:
            MutableHeaders(scope=given.scope)["content-type"] = "application/json"
            request = _ParsedRequest(given.scope, given.receive)
            if self.body_field and (body := await request.body()):
                large = len(body) > LARGE_BYTES
                request.parsed = await aside(self._validated, body) if large else parse(body)
            return await handle(request)

        return handle_json

    def _validated(self, body: bytes) -> object:
        """FastAPI would do this in the event loop. Given the finished model, it passes it on."""
        assert self.body_field
        model, problems = self.body_field.validate(data := parse(body), loc=("body",))
        if problems:
            raise RequestValidationError(problems, body=data)
        return model


class Json(Response):
    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return msgspec.json.encode(content)


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[bytes], keep_alive: bytes | None = None) -> None:
        # The second header stops nginx from holding the stream back.
        super().__init__(events, headers={"cache-control": "no-cache", "x-accel-buffering": "no"})
        # A reader of JSON lines knows no comments, but passes over space ahead of a value.
        nothing = b": keep-alive\n\n" if self.media_type == EventStream.media_type else b" "
        self._events = events
        self._keep_alive = keep_alive or nothing

    async def stream_response(self, send: Send) -> None:
        written = time.monotonic()

        async def write(chunk: bytes) -> None:
            nonlocal written
            written = time.monotonic()
            await send({"type": "http.response.body", "body": chunk, "more_body": True})

        async def keep_alive() -> None:
            while True:
                if (left := written + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                else:
                    await write(self._keep_alive)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keeper = asyncio.create_task(keep_alive())
        try:
            async for chunk in self._events:
                await write(chunk)
        finally:
            keeper.cancel()
        await send({"type": "http.response.body"})


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(data: Mapping[str, Any]) -> bytes:
    """An event that is named by its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


def status_of(error: CorralError) -> int:
    return _STATUSES.get(type(error), 500)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _caller() -> str:
    return VISIT.get().caller


TheService = Annotated[Service, Depends(_service)]
Caller = Annotated[str, Depends(_caller)]
"""Stands for the request's API key, and does not reveal it. Empty on a server without one."""
