"""What a request passes before any route sees it, and its end when the client leaves."""

import re
from collections import Counter
from collections.abc import Callable

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.access_settings import is_loopback
from corral.api.errors import error_response
from corral.api.keys import Keys, require_admin
from corral.errors import Busy, CorralError, Forbidden, TooLarge
from corral.service.visit import VISIT
from corral.settings import Settings

MOST_BODY_BYTES = 64 * 2**20
MOST_HELD_BYTES = 2**30
"""In the bodies of all of one key's open requests."""

_SMALL_BODY_BYTES = 2**14
"""Such a body is never refused for the others, so that a key can always see its queue."""
_OPEN = re.compile(r"(GET|HEAD) /(console(/.*)?)?|\w+ /health")
_FOR_ADMINS = re.compile(r"POST /(models/(load|unload)|lora-adapters|slots/.*)\s*", re.DOTALL)
_PORT = re.compile(r":\d+$")
_OWN_NAMES = {"0.0.0.0", "host.docker.internal", "host.containers.internal"}
"""Other names for this machine, none of which a stranger can register."""


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._keys = Keys(settings.api_key, settings.admin_key)
        self._origins = settings.cors_origin
        self._trusts_its_address = is_loopback(settings.host) and not self._keys.required
        self._held: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, visit = Headers(scope=scope), VISIT.get()
        asked = f"{scope['method']} {scope['path']}"

        def hold(size: int) -> None:
            visit.body_bytes += size
            self._held[visit.caller] += size
            _check_size(visit.body_bytes, self._held[visit.caller])

        try:
            self._check_origin(headers)
            if _OPEN.fullmatch(asked):  # Whoever has no key must not make the server hold a body.
                await self._app(scope, receive, send)
                return
            self._keys.identify(headers, visit)
            if _FOR_ADMINS.fullmatch(asked):
                require_admin()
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

    def _check_origin(self, headers: Headers) -> None:
        """Any web page can make a browser post here, but the browser then says which it was."""
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        own = origin is None or origin.partition("://")[2] == host
        if not (own or origin in self._origins or "*" in self._origins):
            message = f"Pages from {origin} may not use this server. --cors-origin allows them."
            raise Forbidden(message, code="foreign_origin")
        # A page can also point its own name at this machine, and so become the same origin.
        name = _PORT.sub("", host).strip("[]").lower()
        if self._trusts_its_address and not (is_loopback(name) or name in _OWN_NAMES):
            message = f"Without an API key, this server answers only to localhost, not to {name}."
            raise Forbidden(message, code="foreign_host")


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
