"""Giving the memory of large requests back to the system once they have ended.

A request that was cancelled leaves reference cycles, and Python collects those by their number and
not by their size. glibc then keeps what is freed.
"""

import asyncio
import ctypes
import gc
import platform
import time

_LARGE_BYTES = 2**20
_SWEEP_BYTES = 2**26
_UNWINDING_SECONDS = 0.01
"""The request that has ended still holds its memory until its task has."""
_PAUSE_PER_SWEEP = 20
"""A sweep stops the event loop, so the next waits for this many times as long as it took."""
_M_ARENA_MAX = -8

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def use_one_heap() -> None:
    """Call it before any thread starts. glibc can give back the end of its first heap alone."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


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
        if _GLIBC:
            _GLIBC.malloc_trim(0)
        self._not_before = time.monotonic() + _PAUSE_PER_SWEEP * (time.thread_time() - began)
