"""Reading a request's body once its key has memory for it, within limits of size and time."""

import asyncio
import sys
import time
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from corral.errors import InvalidRequest, TooLarge, TooSlow, UnsupportedEncoding
from corral.service import RequestContext
from corral.service.memory import BODY_COPIES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MOST_BODY_BYTES = 64 * 2**20
_MOST_UPLOAD_BYTES = 2**30
BODY_SECONDS = 30
"""How far a body may fall behind `LEAST_BYTES_A_SECOND`."""
LEAST_BYTES_A_SECOND = 2**12

_PIECE_BYTES = 2**18
"""The most that one read from the connection, or one step of decoding, adds to a body."""


def _inflater(start: bytes) -> Any:
    """Some clients send `deflate` without the zlib header that HTTP asks for."""
    has_header = start[0] & 0x0F == zlib.DEFLATED
    return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)


DECODERS: dict[str, Callable[[bytes], Any]] = {
    "gzip": lambda _: zlib.decompressobj(16 + zlib.MAX_WBITS),
    "deflate": _inflater,
    "zstd": lambda _: zstd.ZstdDecompressor(),
}
"""Each makes a decompressor, given the first bytes of its stream."""


async def read_body(context: RequestContext, headers: Headers, receive: Receive) -> bytearray:
    """The body stays unread, and the client's upload waits, until its key has the memory."""
    memory, stated = context.memory, int(headers.get("content-length", 0))
    _check_size(stated, MOST_BODY_BYTES)
    pieces, body = _pieces(receive, MOST_BODY_BYTES), bytearray()
    if encoding := _encoding(headers):
        pieces = _decoded(context, pieces, encoding)
    open_ended = bool(encoding) or "transfer-encoding" in headers
    await memory.reserve("body", BODY_COPIES * (_PIECE_BYTES if open_ended else stated))
    async for piece in pieces:
        body += piece
        if open_ended:
            _check_size(len(body), MOST_BODY_BYTES)
            await memory.reserve("body", BODY_COPIES * (len(body) + _PIECE_BYTES))
    if open_ended:
        await memory.reserve("body", BODY_COPIES * len(body))
    return body


def stream_body(context: RequestContext, headers: Headers, receive: Receive) -> Receive:
    """For a route that keeps no more of its body in memory than one piece."""
    pieces = _pieces(receive, _MOST_UPLOAD_BYTES)
    if encoding := _encoding(headers):
        pieces = _decoded(context, pieces, encoding)

    async def receive_piece() -> Message:
        piece = await anext(pieces, None)
        if error := context.memory.eviction:  # Its key has been revoked.
            raise error
        return {"type": "http.request", "body": piece or b"", "more_body": piece is not None}

    return receive_piece


async def _pieces(receive: Receive, most: int) -> AsyncIterator[bytes]:
    """Only the time spent waiting for the client counts against it."""
    seconds_left: float = BODY_SECONDS
    size, more = 0, True
    while more:
        began = time.monotonic()
        try:
            async with asyncio.timeout(seconds_left):
                message = await receive()
        except TimeoutError:
            raise TooSlow(
                f"The request body fell {BODY_SECONDS} seconds behind a pace of "
                f"{LEAST_BYTES_A_SECOND >> 10} KiB a second."
            ) from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        piece, more = message["body"], message["more_body"]
        earned = len(piece) / LEAST_BYTES_A_SECOND - (time.monotonic() - began)
        seconds_left = min(seconds_left + earned, BODY_SECONDS)
        _check_size(size := size + len(piece), most)
        yield piece


def _encoding(headers: Headers) -> str | None:
    encoding = headers.get("content-encoding", "").lower().removeprefix("x-")
    if encoding in ("", "identity", "utf-8", "utf8"):  # Java programs often put the charset here.
        return None
    if encoding not in DECODERS:
        raise UnsupportedEncoding(
            f"This server does not decode a Content-Encoding of {encoding[:64]!r}. Send the body "
            f"as it is, or in one of {', '.join(DECODERS)}.",
            code="unsupported_encoding",
        )
    return encoding


async def _decoded(
    context: RequestContext, pieces: AsyncIterator[bytes], encoding: str
) -> AsyncIterator[bytes]:
    """A few kilobytes can hold gigabytes, so they are decoded a little at a time."""
    decoder = None
    try:
        async for data in pieces:
            more = bool(data)
            while more:
                decoder = decoder or DECODERS[encoding](data)
                yield (piece := await context.run_in_thread(decoder.decompress, data, _PIECE_BYTES))
                if decoder.eof:  # Another stream may follow.
                    data, decoder = decoder.unused_data, None
                    more = bool(data)
                else:  # zlib hands back the input that it has not used, and zstd keeps it.
                    data, more = getattr(decoder, "unconsumed_tail", b""), bool(piece)
    except (zlib.error, zstd.ZstdError) as error:
        raise InvalidRequest(f"The request body is not valid {encoding}: {error}.") from None
    if decoder:
        raise InvalidRequest(f"The request body is not valid {encoding}: it is cut short.")


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise TooLarge(f"The request body is over the limit of {most >> 20} MiB.")
