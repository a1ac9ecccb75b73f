"""Limits on a connection that has not yet made a request, and so has shown no key."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEADER_BYTES = 2**20


class Connection(HttpToolsProtocol):
    """uvicorn's own takes headers of any size, and waits for them for ever."""

    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_if_silent()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MOST_HEADER_BYTES:
            self.send_400_response(f"The headers are over {MOST_HEADER_BYTES >> 20} MiB.")
        elif not self.cycle or self.cycle.response_complete:
            self._close_if_silent()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0  # What follows a chunked body is headers again.
        super().on_body(body)

    def _close_if_silent(self) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )
