"""Which web pages may use the server. Any page can make a browser post here."""

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from corral.api.middleware.keys import LIMIT_HEADERS
from corral.config.access import is_loopback
from corral.config.settings import Settings
from corral.errors import Forbidden
from corral.service import Runtime

_PORT = re.compile(r":\d+$")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_OWN_NAMES = {"0.0.0.0", "host.docker.internal", "host.containers.internal"}
"""Other names for this machine, none of which a stranger can register."""


def origin_pattern(allowed: Sequence[str]) -> str:
    """A regular expression for the `cors_origin` setting, in which `*` stands for any text."""
    globs = (glob for each in allowed for glob in _as_browsers_write(each))
    # fnmatch would read the brackets of an IPv6 address as a set of characters.
    return "(?i)" + "|".join(fnmatch.translate(glob.replace("[", "[[]")) for glob in globs)


def _as_browsers_write(origin: str) -> list[str]:
    """An origin has a scheme, and neither a closing slash nor its scheme's usual port."""
    bare = origin if origin.endswith("://") else origin.removesuffix("/")
    has_scheme = "://" in bare or bare in ("*", "null")
    forms = [bare] if has_scheme else [f"http://{bare}", f"https://{bare}"]
    return [_DEFAULT_PORT.sub(r"\1\2", form) for form in forms]


@lru_cache(16)
def _foreign_name(host: str) -> str | None:
    """The name in a `Host` header, unless it is this machine's."""
    name = _PORT.sub("", host).strip("[]").lower()
    return None if is_loopback(name) or name in _OWN_NAMES else name


@lru_cache(1)
def _allowed(origins: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(origin_pattern(origins))


def check_origin(settings: Settings, headers: Headers) -> None:
    origin, host = headers.get("origin"), headers.get("host", "localhost")
    is_foreign = origin and origin.partition("://")[2] != host
    if is_foreign and not _allowed(tuple(settings.cors_origin)).fullmatch(str(origin)):
        message = f"Pages from {origin} may not use this server. --cors-origin allows them."
        raise Forbidden(message, code="foreign_origin")
    # A page can also point its own name at this machine, and so become the same origin.
    name = None if settings.has_keys else _foreign_name(host)
    if name is not None and is_loopback(settings.host):
        message = f"Without an API key, this server answers only to localhost, not to {name}."
        raise Forbidden(message, code="foreign_host")


class Cors:
    """Starlette's CORS middleware, for the origins of the settings that are in force."""

    def __init__(self, app: ASGIApp, runtime: Runtime) -> None:
        self._app, self._runtime = app, runtime
        self._origins: list[str] = []
        self._handler = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (origins := self._runtime.settings.cors_origin) != self._origins:
            self._origins, self._handler = (
                origins,
                self._allowing(origins) if origins else self._app,
            )
        await self._handler(scope, receive, send)

    def _allowing(self, origins: list[str]) -> ASGIApp:
        return CORSMiddleware(
            self._app,
            allow_origins=origins,
            allow_origin_regex=origin_pattern(origins),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["retry-after", "request-id", "x-request-id", *LIMIT_HEADERS],
        )
