"""Getting the pictures and sounds that a request gives by address."""

import asyncio
import logging
import ssl
from collections.abc import Iterable
from functools import cache

from corral.errors import InvalidRequest
from corral.protocol import Media
from corral.service.memory import BODY_COPIES, Claim

MOST_BYTES = 64 * 2**20
"""The limit on all of one request's downloads together, which is that of a request body."""
_MOST_SECONDS = 30
_MOST_REDIRECTS = 5
_CONNECTION_BYTES = 2**21
"""The memory reserved for a download under way. It bounds how many a key has at once."""

logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs URLs, and they can be signed.


class Downloads:
    """The downloads of one request. Each URL and each redirect must lead to one of `hosts`."""

    def __init__(self, memory: Claim, hosts: Iterable[str]) -> None:
        self._memory = memory
        self._hosts = {host.lower() for host in hosts}
        self._size = 0

    async def fill(self, media: Media) -> None:
        """Download the data of a picture or sound that has only a URL."""
        if media.url and not media.data:
            if not self._hosts:
                raise _refusal(media, "this server fetches no URLs. Send the bytes, in base64")
            await self._reserve()
            try:
                async with asyncio.timeout(_MOST_SECONDS) as deadline:
                    media.data = await self._get(media, deadline)
            except TimeoutError:
                raise _refusal(media, f"it took over {_MOST_SECONDS} seconds") from None
            finally:
                self._size += len(media.data)
                self._memory.try_reserve("downloads", BODY_COPIES * self._size)

    async def _get(self, media: Media, deadline: asyncio.Timeout) -> bytes:
        import httpx  # Most servers never need it, and it would slow every start.

        async def check(request: httpx.Request) -> None:
            if (host := request.url.netloc.decode()).lower() not in self._hosts:
                raise _refusal(media, f"{host} is not among this server's media_hosts")

        client = httpx.AsyncClient(
            event_hooks={"request": [check]},
            follow_redirects=True,
            max_redirects=_MOST_REDIRECTS,
            headers={"accept-encoding": "identity"},
            verify=_certificates(),
        )
        data, clock = bytearray(), asyncio.get_running_loop().time
        try:
            async with client, client.stream("GET", media.url) as response:
                if not response.is_success:
                    raise _refusal(media, f"its server answered {response.status_code}")
                async for part in response.aiter_raw():
                    data += part
                    if self._size + len(data) > MOST_BYTES:
                        raise _refusal(media, f"a request may bring {MOST_BYTES >> 20} MiB in all")
                    # The wait for memory is no fault of the other server's, so the clock stops.
                    seconds_left = (deadline.when() or 0) - clock()
                    deadline.reschedule(None)
                    await self._reserve(len(data))
                    deadline.reschedule(clock() + seconds_left)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise _refusal(media, str(error) or type(error).__name__) from error
        return bytes(data)

    async def _reserve(self, arrived: int = 0) -> None:
        size = BODY_COPIES * (self._size + arrived) + _CONNECTION_BYTES
        await self._memory.reserve("downloads", size)


@cache
def _certificates() -> ssl.SSLContext:
    """Loading certificates stops the event loop for tens of milliseconds, so it is done once."""
    import httpx

    return httpx.create_ssl_context()


def _refusal(media: Media, cause: str) -> InvalidRequest:
    message = f"{media.param}: the {media.kind} was not fetched: {cause}."
    return InvalidRequest(message, param=media.param, code="media_not_fetched")
