"""Giving the memory of large requests back to the system once they have ended.

A request that was cancelled leaves reference cycles, and Python collects those by their number and
not by their size. glibc then keeps what is freed.
"""

import asyncio
import gc
import time

from corral.system import trim_heap

_LARGE_BYTES = 2**20
_SWEEP_BYTES = 2**26
_UNWINDING_SECONDS = 0.01
"""A request still holds its memory for a moment after it ends, until its task has ended too."""
_PAUSE_PER_SWEEP = 20
"""A sweep stops the event loop, so the next waits for this many times as long as it took."""


class Sweeper:
    def __init__(self) -> None:
        self._freed = 0
        self._due = False
        self._not_before = 0.0

    def note_freed(self, size: int) -> None:
        if size < _LARGE_BYTES:
            return
        self._freed += size
        if self._freed >= _SWEEP_BYTES and not self._due:
            self._due, delay = True, max(self._not_before - time.monotonic(), _UNWINDING_SECONDS)
            asyncio.get_running_loop().call_later(delay, self._sweep)

    def _sweep(self) -> None:
        self._freed, self._due, began = 0, False, time.thread_time()
        gc.collect()
        trim_heap()
        self._not_before = time.monotonic() + _PAUSE_PER_SWEEP * (time.thread_time() - began)
