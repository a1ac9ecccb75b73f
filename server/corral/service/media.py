"""Getting the pictures and sounds that a request gives by address."""

import asyncio
import logging
from collections.abc import Collection, Iterable

from corral.errors import InvalidRequest
from corral.protocol import Media

MOST_BYTES = 64 * 2**20
"""For all of one request's downloads, as for a body."""
_SECONDS = 30
_MOST_REDIRECTS = 5

logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs URLs, and they can be signed.


async def download(media: Iterable[Media], hosts: Collection[str]) -> None:
    """Fill in the data of those that have a URL. Every hop must be to one of `hosts`."""
    room = MOST_BYTES
    for each in media:
        if each.url:
            try:
                async with asyncio.timeout(_SECONDS):
                    each.data = await _get(each, hosts, room)
            except TimeoutError:
                raise _refusal(each, f"it took over {_SECONDS} seconds") from None
            room -= len(each.data)


async def _get(media: Media, hosts: Collection[str], room: int) -> bytes:
    if not hosts:
        raise _refusal(media, "this server fetches no URLs. Send the bytes, in base64")
    import httpx  # Most servers never need it, and it would slow every start.

    async def check(request: httpx.Request) -> None:
        url = request.url
        if url.netloc.decode().lower() not in {host.lower() for host in hosts}:
            raise _refusal(media, f"{url.netloc.decode()} is not among this server's media_hosts")

    client = httpx.AsyncClient(
        event_hooks={"request": [check]},
        follow_redirects=True,
        max_redirects=_MOST_REDIRECTS,
        headers={"accept-encoding": "identity"},
    )
    data = bytearray()
    try:
        async with client, client.stream("GET", media.url) as response:
            if not response.is_success:
                raise _refusal(media, f"its server answered {response.status_code}")
            async for part in response.aiter_raw():
                data += part
                if len(data) > room:
                    raise _refusal(media, f"a request may bring {MOST_BYTES >> 20} MiB in all")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _refusal(media, str(error) or type(error).__name__) from error
    return bytes(data)


def _refusal(media: Media, cause: str) -> InvalidRequest:
    message = f"{media.param}: the {media.kind} was not fetched: {cause}."
    return InvalidRequest(message, param=media.param, code="media_not_fetched")
