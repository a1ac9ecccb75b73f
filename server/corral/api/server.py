"""Running the app and its pool of models until a signal says to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, nullcontext
from types import FrameType
from typing import cast

import uvicorn
import uvloop
from fastapi import FastAPI

from corral.api.app import create_app
from corral.api.example import curl_example
from corral.api.middleware.connection import Connection
from corral.api.openai.batches.runner import Runner
from corral.api.openai.responses.expiry import erase_expired
from corral.config.access import is_loopback
from corral.config.settings import Settings
from corral.errors import ConfigError
from corral.service import Runtime
from corral.service.hangups import handling_hangups
from corral.system import raise_open_file_limit, use_one_heap

_GRACE_SECONDS = 1
"""The time that clients get to read their last error, once the drain timeout has passed."""
_KEEP_ALIVE_SECONDS = 75
"""This outlasts the idle timeouts of clients and load balancers, so that they close first."""
_GIL_SWITCH_SECONDS = 0.0002
"""After each read and write, the event loop waits this long for a thread that is busy."""

_log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Sleeps until it is told to stop, where uvicorn's own loop wakes ten times a second."""

    def __init__(self, config: uvicorn.Config, runtime: Runtime, url: str) -> None:
        super().__init__(config)
        self._runtime = runtime
        self._url = url
        self._loop = asyncio.get_running_loop()
        self._serving: asyncio.Task[None] | None = None

    async def main_loop(self) -> None:
        self._serving = asyncio.create_task(self._start_and_serve())
        await asyncio.wait([self._serving])
        if not self._serving.cancelled():
            self._serving.result()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.force_exit, self.should_exit = self.should_exit, True
        if self._serving:
            self._loop.call_soon_threadsafe(self._serving.cancel)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._runtime.begin_shutdown()
        deadline = asyncio.create_task(self._cut_short())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _cut_short(self) -> None:
        """End open requests with an error. uvicorn's own deadline would cut them off silently."""
        await asyncio.sleep(self._runtime.settings.drain_timeout)
        stopping = asyncio.create_task(self._runtime.stop())
        await asyncio.sleep(_GRACE_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await stopping

    async def _start_and_serve(self) -> None:
        await self._runtime.start()
        gc.freeze()  # Scanning all that was imported would stall a stream for tens of milliseconds.
        example = await curl_example(self._runtime, self._url)
        _log.info("Ready at %s", self._url)
        _log.info("Try: %s", example)
        await Runner.of(cast(FastAPI, self.config.app)).serve()


def run(settings: Settings, reread: Callable[[], Settings]) -> None:
    """`reread` gives the settings anew, for a reload."""
    settings.check_guarded()
    # Each waiting request holds a descriptor, and the usual limit of 1,024 is too low for them.
    raise_open_file_limit()
    use_one_heap()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    with _listen(settings.host, settings.port) as listener:
        uvloop.run(_serve(settings, listener, reread))


@contextmanager
def run_in_background(settings: Settings) -> Iterator[tuple[int, Future[None]]]:
    """Serve during the block, which gets the port and a future for any failure."""
    listener, failure, stop = _listen(settings.host, settings.port), Future[None](), Future[None]()

    def serve() -> None:
        try:
            with listener:
                uvloop.run(_serve(settings, listener, stop=stop))
        except Exception as error:
            failure.set_exception(error)

    port: int = listener.getsockname()[1]
    (thread := threading.Thread(target=serve, name="server", daemon=True)).start()
    try:
        yield port, failure
    finally:
        if not failure.done():
            stop.set_result(None)
        thread.join()  # A server saves its usage and its batches' last results as it stops.


async def _serve(
    settings: Settings,
    listener: socket.socket,
    reread: Callable[[], Settings] | None = None,
    stop: Future[None] | None = None,
) -> None:
    """A server that a command runs for itself has no `reread`, and does no upkeep."""
    address, port, *_ = listener.getsockname()
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
    runtime = Runtime(settings, reread)
    config = uvicorn.Config(
        create_app(runtime),
        http=Connection,  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config, runtime, url)
    if stop:
        asyncio.wrap_future(stop).add_done_callback(
            lambda _: server.handle_exit(signal.SIGTERM, None)
        )
    async with _upkeep(runtime) if reread else nullcontext():
        _log.info("Listening at %s", url)
        if not (settings.has_keys or is_loopback(address)):
            _log.warning(
                "No API key is set, so anyone who can reach this address can use the models."
            )
        async with runtime:
            await server.serve([listener])


@asynccontextmanager
async def _upkeep(runtime: Runtime) -> AsyncIterator[None]:
    """During the block, SIGHUP reloads the settings, and expired responses are erased."""
    erasing = asyncio.create_task(erase_expired(runtime))
    try:
        with handling_hangups(runtime.reloader):
            yield
    finally:
        erasing.cancel()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family)
    except OSError as error:
        is_lookup = isinstance(error, socket.gaierror)
        cause = error.strerror if is_lookup else os.strerror(error.errno or 0)
        raise ConfigError(f"Cannot listen on {host} port {port}: {cause}.") from None
