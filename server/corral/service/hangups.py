"""SIGHUP, which reloads the settings unless it comes from the server's own terminal closing."""

import asyncio
import errno
import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corral.errors import ConfigError
from corral.service.reloading import Reloader

_CHECK_SECONDS = 1
_SKEW_SECONDS = 1
"""A shell passes the signal on to its jobs a moment before or after their terminal goes."""

_log = logging.getLogger(__name__)


@contextmanager
def handling_hangups(reloader: Reloader) -> Iterator[None]:
    hangups = _Hangups(reloader)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangups.on_signal)
    try:
        yield
    finally:
        for task in hangups.tasks:
            task.cancel()


class _Hangups:
    """A signal does not tell who sent it, so one that comes as the terminal goes is taken for its.

    A server that has outlived its terminal, as after `disown`, reloads on every later signal.
    """

    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader
        self._signalled_at = -math.inf
        self._is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._watcher = asyncio.create_task(self._watch_terminal()) if _has_terminal() else None
        self.tasks = {self._watcher} if self._watcher else set()

    def on_signal(self) -> None:
        self._signalled_at = time.monotonic()
        if not self._watcher or self._watcher.done() or _has_terminal():
            self.tasks.add(task := asyncio.create_task(self._reload()))
            task.add_done_callback(self.tasks.discard)

    async def _reload(self) -> None:
        with suppress(ConfigError):  # The reloader has logged it.
            await self._reloader.reload()

    async def _watch_terminal(self) -> None:
        seen_at = time.monotonic()
        while _has_terminal():
            seen_at = time.monotonic()
            await asyncio.sleep(_CHECK_SECONDS)
        await asyncio.sleep(_SKEW_SECONDS)
        if self._signalled_at > seen_at - _SKEW_SECONDS and not self._is_under_nohup:
            _log.info("Stopping, as the terminal has closed")
            signal.raise_signal(signal.SIGTERM)
        else:
            _log.info("The terminal has closed, and the server goes on")


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)  # These say nothing of the terminal.
    return True
