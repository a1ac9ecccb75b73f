"""Telling who sent a request."""

import hashlib
from collections.abc import Sequence

from starlette.datastructures import Headers

from corral.errors import Unauthorized
from corral.service import RequestContext

_ADMIN = "admin"


class Keys:
    def __init__(self, keys: Sequence[str], admin_key: str | None) -> None:
        self.required = bool(keys)
        self._all_are_admins = admin_key is None and len(keys) < 2
        # Keys are looked up by hash, so that timing does not reveal how much of a key was right.
        self._labels = {_digest(key.encode()): str(place) for place, key in enumerate(keys, 1)}
        if admin_key:
            self._labels[_digest(admin_key.encode())] = _ADMIN

    def identify(self, headers: Headers, context: RequestContext) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = (_digest(key.encode("latin-1")) for key in sent if self._labels)
        if caller := next(filter(self._labels.__contains__, digests), None):
            context.caller, context.log_fields["key"] = caller, self._labels[caller]
        elif self.required:
            raise Unauthorized(
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
            )
        context.admin = self._all_are_admins or self._labels.get(context.caller) == _ADMIN


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
