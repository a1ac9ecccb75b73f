"""What a request passes before any route sees it, and its end when the client leaves."""

from collections import Counter
from collections.abc import Callable

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.api.access import Access, AccessTable
from corral.api.errors import error_response
from corral.api.keys import Keys
from corral.api.origins import Origins
from corral.errors import Busy, CorralError, Forbidden, TooLarge
from corral.service.visit import VISIT
from corral.settings import Settings

MOST_BODY_BYTES = 64 * 2**20
MOST_HELD_BYTES = 2**30
"""In the bodies of all of one key's open requests."""

_SMALL_BODY_BYTES = 2**14
"""Such a body is never refused for the others, so that a key can always see its queue."""


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, access: AccessTable) -> None:
        self._app = app
        self._keys = Keys(settings.api_key, settings.admin_key)
        self._origins = Origins(settings)
        self._access = access
        self._held: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, visit = Headers(scope=scope), VISIT.get()
        access = self._access.of(scope["method"], scope["path"])

        def hold(size: int) -> None:
            visit.body_bytes += size
            self._held[visit.caller] += size
            _check_size(visit.body_bytes, self._held[visit.caller])

        try:
            self._origins.check(headers)
            if access is Access.PUBLIC:  # Whoever has no key must not make the server hold a body.
                await self._app(scope, receive, send)
                return
            self._keys.identify(headers, visit)
            if access is Access.ADMIN and not visit.admin:
                raise Forbidden("This needs the server's admin key.", code="admin_key_required")
            _check_size(int(headers.get("content-length", 0)))
            if (body := await _read_body(receive, hold)) is not None:
                await self._serve(scope, body, receive, send)
        except CorralError as error:
            await error_response(scope["path"], error)(scope, receive, send)
        finally:
            self._held[visit.caller] -= visit.body_bytes

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return unread.pop()

        async def cancel_on_disconnect() -> None:
            await receive()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect)
            await self._app(scope, replay, send)
            tasks.cancel_scope.cancel()


async def _read_body(receive: Receive, hold: Callable[[int], None]) -> bytes | None:
    """None if the client left first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        hold(len(part := message.get("body", b"")))
        body += part
        if not message.get("more_body"):
            return bytes(body)
    return None


def _check_size(size: int, with_others: int = 0) -> None:
    if size > MOST_BODY_BYTES:
        raise TooLarge(f"The request body is over the limit of {MOST_BODY_BYTES >> 20} MiB.")
    if size > _SMALL_BODY_BYTES and with_others > MOST_HELD_BYTES:
        raise Busy(
            f"This key's open requests already hold {MOST_HELD_BYTES >> 20} MiB. Send this one "
            "again when some have ended.",
            code="rate_limit_exceeded",
        )
