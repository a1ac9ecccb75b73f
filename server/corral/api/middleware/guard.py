"""Checking a request's origin and key, reading its body, and cancelling it if its client leaves."""

import asyncio
from collections import Counter

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.api.core import Access
from corral.api.core.access import AccessTable
from corral.api.core.routing import context_of
from corral.api.middleware.bodies import read_body, stream_body
from corral.api.middleware.error_handler import error_response
from corral.api.middleware.keys import identify, with_limit_headers
from corral.api.middleware.origins import check_origin
from corral.errors import Busy, CorralError, Forbidden
from corral.service import Runtime
from corral.service.memory import Claim

SPARE_REQUESTS = 256
"""A key may have this many open beyond `max_requests`, for other models and to see its queue."""

_HEADER_BYTES_OF_A_REQUEST = 2**12
_SLICE_BYTES = 2**16
_GRACE_SECONDS = 2
"""The time that a request whose reply was evicted gets to tell its client, before it is cut off."""


class Guard:
    def __init__(self, app: ASGIApp, runtime: Runtime, access: AccessTable) -> None:
        self._app = app
        self._runtime = runtime
        self._access = access
        self._open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, context = Headers(scope=scope), context_of(scope)
        access = self._access.of(scope["method"], scope["path"])
        settings = self._runtime.settings
        try:
            check_origin(settings, headers)
            if access is Access.PUBLIC:  # Its body is never read, since anyone can send one.
                await self._app(scope, receive, send)
                return
            identify(self._runtime.keys, headers, context)
            if context.limits:
                send = with_limit_headers(send, context.limits)
            needs_admin = (
                settings.admin_key if access is Access.ADMIN_IF_SET else access is Access.ADMIN
            )
            if needs_admin and not context.admin:
                message = "This needs the admin key, which a server with several keys must set."
                raise Forbidden(message, code="admin_key_required")
            await self._admit(scope, access, headers, receive, send)
        except ClientDisconnect:
            pass
        except CorralError as error:
            await error_response(scope, error)(scope, receive, send)

    async def _admit(
        self, scope: Scope, access: Access, headers: Headers, receive: Receive, send: Send
    ) -> None:
        context, weight = context_of(scope), _weight(scope)
        most_open = self._runtime.settings.max_requests + SPARE_REQUESTS
        if self._open[context.caller] >= most_open:
            raise Busy(
                f"This key already has {most_open} requests open, which is the server's "
                f"max_requests and {SPARE_REQUESTS} more. Send it again when some have ended.",
                code="rate_limit_exceeded",
            )
        self._open[context.caller] += weight
        context.memory = self._runtime.ledger.claim(context.caller)
        try:
            if access is Access.UPLOAD:
                await self._app(scope, stream_body(context, headers, receive), send)
                return
            if access is Access.UPLOAD_AND_WAIT:
                await self._serve(scope, stream_body(context, headers, receive), receive, send)
                return
            # The route takes the body out of this list, so that it is freed once it is parsed.
            unread: list[Message] = [
                {"type": "http.request", "body": await read_body(context, headers, receive)}
            ]
            if error := context.memory.eviction:  # Its key was revoked during the upload.
                raise error

            async def replay() -> Message:
                return unread.pop()

            await self._serve(scope, replay, receive, send, is_read=True)
        finally:
            self._open[context.caller] -= weight
            context.memory.close()

    async def _serve(
        self, scope: Scope, body: Receive, receive: Receive, send: Send, *, is_read: bool = False
    ) -> None:
        """The client is watched once its body has been read, which `is_read` says it has."""
        loop, memory, answered = asyncio.get_running_loop(), context_of(scope).memory, False
        delivered = asyncio.Event()

        async def deliver() -> Message:
            message: Message = await (asyncio.Future() if delivered.is_set() else body())
            if not message.get("more_body"):
                delivered.set()
            return message

        async def answer(message: Message) -> None:
            nonlocal answered
            answered = True
            is_long = len(message.get("body", b"")) > _SLICE_BYTES
            await (_send_in_slices(send, message, memory) if is_long else send(message))

        def cut_off(seconds: float) -> None:
            if not deadline.expired():
                deadline.reschedule(loop.time() + seconds)

        async def watch_for_disconnect() -> None:
            if not is_read:
                await delivered.wait()
            await receive()
            cut_off(0)

        memory.when_evicted.append(lambda _: cut_off(_GRACE_SECONDS))
        watcher = loop.create_task(watch_for_disconnect())
        try:
            async with asyncio.timeout(None) as deadline:
                await self._app(scope, deliver, answer)
        except TimeoutError:
            if not deadline.expired():
                raise
            if memory.eviction and not answered:
                raise memory.eviction from None
        finally:
            watcher.cancel()


def _weight(scope: Scope) -> int:
    """A request keeps its headers while it is open, so one with long ones counts as several."""
    size = len(scope["raw_path"]) + len(scope["query_string"])
    size += sum([len(name) + len(value) + 100 for name, value in scope["headers"]])
    return 1 + size // _HEADER_BYTES_OF_A_REQUEST


async def _send_in_slices(send: Send, message: Message, memory: Claim) -> None:
    """uvicorn would take a body of any size at once, and keep it after its request has ended."""
    body = message["body"]
    memory.count_reply(uncounted := max(len(body) - memory.size - memory.reply_bytes, 0))
    for start in range(0, len(body), _SLICE_BYTES):
        await send({**message, "body": body[start : start + _SLICE_BYTES], "more_body": True})
        await asyncio.sleep(0)  # A fast reader must not keep the event loop from the others.
    await send({**message, "body": b""})
    memory.count_reply(-uncounted)
