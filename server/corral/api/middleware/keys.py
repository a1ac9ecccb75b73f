"""Telling who sent a request, and telling them how much of their limits is left."""

import math
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import Message, Send

from corral.errors import Unauthorized
from corral.service import RequestContext
from corral.service.accounts.keys import Keys, caller_of
from corral.service.accounts.rate_limits import RateLimits

LIMIT_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in RateLimits._fields
    for figure in ("limit", "remaining", "reset")
]


def identify(keys: Keys, headers: Headers, context: RequestContext) -> None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    sent = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    callers = (*(caller_of(each.encode("latin-1")) for each in sent if each), "")
    if (caller := next(filter(keys.admits, callers), None)) is None:
        raise Unauthorized(
            "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
            code="invalid_api_key",
        )
    key = keys.of(caller)
    context.caller, context.admin, context.limits = caller, key.admin, keys.limits_of(caller)
    if caller:
        context.log_fields["key"] = key.name


def with_limit_headers(send: Send, limits: RateLimits) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            added = ((name.encode(), value.encode()) for name, value in _headers(limits))
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_with_headers


def _headers(limits: RateLimits) -> Iterator[tuple[str, str]]:
    for bucket in limits:
        if bucket.limit:
            yield f"x-ratelimit-limit-{bucket.unit}", str(bucket.limit)
            yield f"x-ratelimit-remaining-{bucket.unit}", str(bucket.remaining)
            yield f"x-ratelimit-reset-{bucket.unit}", _duration(bucket.seconds_until_full)


def _duration(seconds: float) -> str:
    """OpenAI writes durations as Go does: `20ms`, `1.5s` and `6m0s`."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    return f"{f'{minutes}m' if minutes else ''}{milliseconds / 1000:g}s"
