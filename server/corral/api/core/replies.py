"""Sending a reply, as JSON or as a stream of server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send
from typing_extensions import TypedDict

from corral.api.core.errors import error_body, status_of
from corral.api.core.routing import context_of
from corral.api.core.vectors import Vector
from corral.errors import CorralError
from corral.service import RequestContext

KEEP_ALIVE_SECONDS = 4
"""The longest silence in a stream. Proxies and clients give up on one, httpx after 5 seconds."""

MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
"""The `responses` of a route that can answer with an `EventStream`."""

_encode = msgspec.json.Encoder(enc_hook=Vector.floats).encode


class Json(Response):
    """A response that is encoded when it is sent, in a thread if it may be large."""

    media_type = "application/json"

    def __init__(self, content: object) -> None:
        self.status_code, self.background, self._content = 200, None, content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.body = await context_of(scope).offload(_encode, self._content)
        self._content = None
        self.init_headers()
        await super().__call__(scope, receive, send)


def error_event(error: CorralError) -> bytes:
    return event(error_body(error, status_of(error)))


class EventStream(Response):
    """Its headers wait for the first of `events`, so that a quick refusal has its own status.

    That event may be empty, to say that the request was accepted. If it is slow, the headers and
    keep-alives go ahead, and `failure` then formats a refusal, as it does any later error.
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
            context_of(scope).failed(error)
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
                self._started, headers = True, self.raw_headers
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if chunk or not more:
                await send({"type": "http.response.body", "body": chunk, "more_body": more})
                self._written = time.monotonic()


class Reply(Protocol):
    """A generation in a dialect's format."""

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


def warnings_field(context: RequestContext) -> Warnings:
    """Warnings go in the body, because a stream's headers may have been sent before they arise."""
    return {"warnings": context.warnings} if context.warnings else {}
