"""One client's connection: the limits that hold before it has shown a key, and its pace."""

import asyncio
from typing import Any, ClassVar

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MOST_HEADER_BYTES = 2**15
MOST_HEADERS = 128
HEADER_SECONDS = 20
"""From a request's first byte to the end of its headers, however they trickle in."""
STALLED_SECONDS = 300
"""How long a client may leave its reply unread once the socket's buffers are full."""
MOST_PIPELINED = 16
MOST_IDLE_BYTES = 2**26
"""The memory of all the connections that have no request open."""

_CONNECTION_BYTES = 2**13
_HEADER_LINE_BYTES = 2**7
"""What Python's objects for one header take, beside its text."""
_SHORT_READ_BYTES, _LONG_READ_BYTES = 2**14, 2**18


class Connection(asyncio.BufferedProtocol):
    """Chooses how much is read at a time, which uvicorn's protocol cannot.

    The event loop would read 256 kB at once. A request that waits for memory holds whatever has
    been read of its body, and thousands may wait.
    """

    _buffer = memoryview(bytearray(_LONG_READ_BYTES))
    """All connections share it, because each read is copied out before the next begins."""

    def __init__(self, **options: Any) -> None:
        self._http = _Http(**options)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer if self._http.is_uploading else self._buffer[:_SHORT_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(bytes(self._buffer[:nbytes]))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class _IdleConnections:
    """Anyone can open a connection, so past their limit the oldest is closed for a newcomer."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Transport, int] = {}
        self._total = 0

    def note(self, transport: asyncio.Transport, size: int) -> None:
        self._total += size - self._sizes.get(transport, 0)
        self._sizes[transport] = size
        while self._total > MOST_IDLE_BYTES:
            self.forget(oldest := next(iter(self._sizes)))
            oldest.abort()

    def forget(self, transport: asyncio.Transport) -> None:
        self._total -= self._sizes.pop(transport, 0)


class _Http(HttpToolsProtocol):
    """uvicorn's protocol takes any number of headers, waits for them for ever, and drops the body
    of a request that offers an upgrade. This one mends those three."""

    _idle: ClassVar = _IdleConnections()
    _header_bytes = 0
    _body_bytes = 0
    _headers_are_due = False
    _serving: RequestResponseCycle | None = None
    _stall: asyncio.TimerHandle | None = None

    @property
    def is_uploading(self) -> bool:
        """Whether the app is reading a long body. Reading pauses after one piece unless it is."""
        return self._body_bytes > _SHORT_READ_BYTES

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(_SHORT_READ_BYTES)
        self._close_after(self.timeout_keep_alive)
        self._idle.note(transport, _CONNECTION_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._idle.forget(self.transport)
        if self._stall:
            self._stall.cancel()
        if self._serving and not self._serving.response_complete:
            # uvicorn tells only the newest request, which may be pipelined behind this one.
            self._serving.disconnected = True
            self._serving.message_event.set()

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        try:
            self._parse(data)
        except HttpParserError as error:
            cause = error.__context__  # The parser wraps what one of the callbacks has raised.
            is_refusal = isinstance(cause, HttpParserError)
            self.send_400_response(str(cause) if is_refusal else "This is not HTTP.")
            return
        if self._header_bytes > MOST_HEADER_BYTES:
            self.send_400_response(f"The headers are over {MOST_HEADER_BYTES >> 10} KiB.")
        elif not self.cycle or self.cycle.response_complete:
            self._await_headers()
        elif self.cycle.body and self.cycle.more_body:
            self.flow.pause_reading()  # The app resumes it when it asks for more.

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) == MOST_HEADERS:
            raise HttpParserError(f"There are over {MOST_HEADERS} headers.")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if size > MOST_HEADER_BYTES:
            raise HttpParserError(f"The headers are over {MOST_HEADER_BYTES >> 10} KiB.")
        if len(self.pipeline) == MOST_PIPELINED:
            raise HttpParserError(f"Over {MOST_PIPELINED} requests wait on this connection.")
        self._header_bytes, self._headers_are_due = 0, False
        self._unset_keepalive_if_required()
        self._idle.forget(self.transport)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0  # What follows a chunked body is headers again.
        self._body_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes = self._body_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():
            self.cycle.body.clear()
            self._idle.note(self.transport, self._size())

    def pause_writing(self) -> None:
        super().pause_writing()
        self._stall = self.loop.call_later(STALLED_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall:
            self._stall.cancel()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._serving = cycle
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes | memoryview) -> None:
        """A server may decline an upgrade, such as Java's and curl's offer of HTTP/2.

        The parser takes what follows the headers for the new protocol, so a fresh one is given the
        request again without the offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except HttpParserUpgrade as upgrade:
                if (method := self.parser.get_method()) == b"CONNECT":
                    raise HttpParserError from upgrade
                version = self.parser.get_http_version().encode()
                lines = [b"%b %b HTTP/%b" % (method, self.url, version)]
                lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                self.parser = HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _await_headers(self) -> None:
        """Set the deadline for the next headers, which also covers the rest of a refused body."""
        if not (self._header_bytes or self._body_bytes):
            self._headers_are_due = False
            self._close_after(self.timeout_keep_alive)
        elif not self._headers_are_due:
            self._headers_are_due = True
            self._close_after(HEADER_SECONDS)
        self._idle.note(self.transport, self._size())

    def _size(self) -> int:
        headers = self.headers or ()
        text = sum([len(name) + len(value) + _HEADER_LINE_BYTES for name, value in headers])
        return _CONNECTION_BYTES + max(text, self._header_bytes)

    def _close_after(self, seconds: float) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(seconds, self.transport.abort)
