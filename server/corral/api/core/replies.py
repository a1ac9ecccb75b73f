"""What every route needs: JSON in, JSON or server-sent events out, and the service."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Annotated, Any, ClassVar, Protocol, TypeAlias

import msgspec
from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema
from starlette.datastructures import MutableHeaders
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from corral import errors
from corral.api.core.errors import error_body
from corral.api.core.parsing import Shape, fail_fast, measure, parse
from corral.errors import CorralError, InvalidRequest
from corral.service.context import VISIT
from corral.service.service import Service
from corral.service.threads import LARGE_BYTES, aside_if_large, run_in_thread

KEEP_ALIVE_SECONDS = 4
"""Of silence in a stream. Proxies and clients give up on a silent one, httpx after five."""

_MOST_UNKNOWN_FIELDS = 256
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
    """Gives FastAPI a parsed body, so that the bytes need not be kept."""

    parsed: Any
    has_body = False

    async def body(self) -> bytes:
        return b"{}" if self.has_body else b""

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever its label, since `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(given: Request) -> Response:
            del MutableHeaders(scope=given.scope)["content-type"]
            request = _ParsedRequest(given.scope, given.receive)
            if self.body_field:
                await self._read(request)
            return await handle(request)

        return handle_json

    async def _read(self, request: _ParsedRequest) -> None:
        if not (body := (await request.receive())["body"]):  # The guard gives it in one piece.
            return
        visit, shape = VISIT.get(), await aside_if_large(measure, body)
        await visit.memory.reserve("body", shape.memory)
        large, request.has_body = visit.body_bytes > LARGE_BYTES, True
        request.parsed = (
            await run_in_thread(self._validated, body, shape) if large else parse(body, shape)
        )

    def _validated(self, body: bytearray, shape: Shape) -> object:
        """FastAPI would do this in the event loop. Given the finished model, it passes it on."""
        assert self.body_field
        data = parse(body, shape)
        body.clear()
        model, problems = self.body_field.validate(data, loc=("body",))
        if problems:
            raise RequestValidationError(problems, body=data)
        return model


class Json(Response):
    """It is encoded as it is sent, and beside the event loop if it may be large."""

    media_type = "application/json"

    def __init__(self, content: object) -> None:
        self.status_code, self.background, self._content = 200, None, content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.body, self._content = await aside_if_large(msgspec.json.encode, self._content), None
        self.init_headers()
        await super().__call__(scope, receive, send)


def error_event(error: CorralError) -> bytes:
    return event(error_body(error, status_of(error)))


class EventStream(Response):
    """Its headers wait for the first of `events`, so that a quick refusal has its own status.

    That may be empty, to say that the request was accepted. If it is slow to come, the headers and
    keep-alives go ahead, and a refusal is then worded by `failure`, as any later one is.
    """

    media_type = "text/event-stream"
    keep_alive = b": keep-alive\n\n"

    def __init__(
        self, events: AsyncIterator[bytes], failure: Callable[[CorralError], bytes] = error_event
    ) -> None:
        self.status_code, self.background = 200, None
        # The second header stops nginx from holding the stream back.
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self._events = events
        self._failure = failure
        self._started = False
        self._written = time.monotonic()
        self._writing = asyncio.Lock()
        """A long event is sent in slices, and no keep-alive may come between them."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeper = asyncio.create_task(self._keep_alive(send))
        try:
            async for chunk in self._events:
                await self._write(send, chunk)
        except CorralError as error:
            if not self._started:
                raise
            VISIT.get().failed(error)
            await self._write(send, self._failure(error))
        finally:
            keeper.cancel()
        await self._write(send, b"", more=False)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            if (left := self._written + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self._write(send, self.keep_alive)

    async def _write(self, send: Send, chunk: bytes, *, more: bool = True) -> None:
        async with self._writing:
            if not self._started:
                self._started = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
                )
            if chunk or not more:
                await send({"type": "http.response.body", "body": chunk, "more_body": more})
                self._written = time.monotonic()


class Reply(Protocol):
    """A generation in a dialect's words."""

    async def whole(self) -> object: ...

    def stream(self) -> AsyncIterator[bytes]: ...


async def respond(
    begin: Callable[[], Awaitable[Reply]],
    stream: bool,
    streamed_as: Callable[[AsyncIterator[bytes]], Response] = EventStream,
) -> Response:
    """`begin` does all that may wait or refuse, such as loading a model and getting a permit."""

    async def events() -> AsyncIterator[bytes]:
        reply = await begin()
        yield b""
        async for chunk in reply.stream():
            yield chunk

    return streamed_as(events()) if stream else Json(await (await begin()).whole())


def event(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def named_event(data: Mapping[str, Any]) -> bytes:
    """An event that is named by its `type`."""
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


class Warnings(TypedDict, total=False):
    warnings: list[str]


def warnings_field() -> Warnings:
    """Every dialect's reply has it, if there are any. A stream's headers may be long gone."""
    warnings = VISIT.get().warnings
    return {"warnings": warnings} if warnings else {}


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
