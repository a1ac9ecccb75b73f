"""Preparing jobs in the order of their arrival, but so that none waits long for a slow one."""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar

from corral.errors import CorralError

_THREADS = 16
_PATIENCE_SECONDS = 0.05
"""How long a job waits for the one before it."""
_SWITCH_SECONDS = 0.0002
"""The engine waits this long for a busy thread after each of its many native calls."""

_CANCELLED: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


class Intake:
    """One thread calls these methods."""

    def __init__(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="intake")
        self._latest: list[Future[None]] = []
        self._preparing: dict[int, tuple[Future[None], threading.Event]] = {}

    def prepare(self, job: int, work: Callable[[], None]) -> None:
        """`work` reports its own failures."""
        before, cancelled = self._latest, threading.Event()

        def in_turn() -> None:
            wait(before, _PATIENCE_SECONDS)
            _CANCELLED.set(cancelled)
            work()

        self._latest = [future := self._threads.submit(in_turn)]
        self._preparing[job] = future, cancelled
        future.add_done_callback(lambda _: self._preparing.pop(job))

    def cancel(self, job: int, withdraw: Callable[[], None]) -> None:
        """`withdraw` is called once the job's preparation can no longer hand it to the engine."""
        if not (preparing := self._preparing.get(job)):
            withdraw()
            return
        future, cancelled = preparing
        cancelled.set()
        future.cancel()
        future.add_done_callback(lambda _: withdraw())


def stop_if_cancelled() -> None:
    """For slow preparation to call between its steps."""
    if (cancelled := _CANCELLED.get()) and cancelled.is_set():
        raise CorralError("The request was cancelled.")
