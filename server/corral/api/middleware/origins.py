"""Which web pages may use the server. Any page can make a browser post here."""

import fnmatch
import re
from collections.abc import Sequence
from functools import lru_cache

from starlette.datastructures import Headers

from corral.config.access import is_loopback
from corral.config.settings import Settings
from corral.errors import Forbidden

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


class Origins:
    def __init__(self, settings: Settings) -> None:
        self._allowed = re.compile(origin_pattern(settings.cors_origin))
        self._trusts_its_address = is_loopback(settings.host) and not settings.client_keys

    def check(self, headers: Headers) -> None:
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if origin and origin.partition("://")[2] != host and not self._allowed.fullmatch(origin):
            message = f"Pages from {origin} may not use this server. --cors-origin allows them."
            raise Forbidden(message, code="foreign_origin")
        # A page can also point its own name at this machine, and so become the same origin.
        if self._trusts_its_address and (name := _foreign_name(host)) is not None:
            message = f"Without an API key, this server answers only to localhost, not to {name}."
            raise Forbidden(message, code="foreign_host")
