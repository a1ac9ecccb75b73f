"""What a request passes before any route sees it, and its end when the client leaves."""

import hashlib
import ipaddress
import re
import secrets

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corral.api.errors import error_response
from corral.errors import CorralError, Forbidden, TooLarge, Unauthorized
from corral.settings import Settings

MOST_BODY_BYTES = 64 * 2**20

_PORT = re.compile(r":\d+$")
_OWN_NAMES = {"0.0.0.0", "host.docker.internal", "host.containers.internal"}
"""Other names for this machine, none of which a stranger can register."""


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        api_key = settings.api_key
        self._origins = settings.cors_origin
        self._trusts_its_address = is_loopback(settings.host) and not api_key
        self._app = app
        self._api_key = api_key
        self._caller = hashlib.sha256(api_key.encode()).hexdigest() if api_key else ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            self._check_origin(headers)
            if scope["path"] != "/health":
                self._check_key(headers)
            scope["state"] = {"caller": self._caller}
            body = await _read_body(receive)
        except CorralError as error:
            await error_response(scope["path"], error)(scope, receive, send)
            return
        if body is None:
            return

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

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        expected = self._api_key.encode()
        if not any(secrets.compare_digest(key.encode("latin-1"), expected) for key in sent):
            raise Unauthorized(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
            )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


async def _read_body(receive: Receive) -> bytes | None:
    """None if the client left first."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MOST_BODY_BYTES:
            raise TooLarge(f"The request body is over the limit of {MOST_BODY_BYTES >> 20} MiB.")
        if not message.get("more_body"):
            return bytes(body)
    return None
