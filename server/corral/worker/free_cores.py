"""Computing on fewer threads while other programs keep cores busy."""

import time
from operator import sub
from typing import NamedTuple

from corral.system import allowed_cores, busy_seconds
from corral.worker.compute_lock import ComputeLock

_WINDOW_SECONDS = 0.25
_BUSY_SHARE = 0.6
"""A core counts as taken from this share of its time on. The front takes less under most loads."""


class _Clocks(NamedTuple):
    wall: float
    own: float
    """The CPU time of this process."""
    total: float
    """The CPU time of all programs on its cores."""


class FreeCores:
    """Threads meet hundreds of times for each token, and all wait whenever one has lost its core.

    So two threads on two cores, beside one busy program, are five times as slow as one thread.
    """

    def __init__(self, threads: int, lock: ComputeLock) -> None:
        self._most = self._threads = threads
        self._lock = lock
        self._cores = allowed_cores()
        self._start = self._clocks()

    def threads(self) -> int:
        if time.monotonic() - self._start.wall > _WINDOW_SECONDS:
            start, self._start = self._start, self._clocks()
            wall, own, total = map(sub, self._start, start)
            # Another worker computes only while this one waits or idles, and so takes nothing.
            if self._lock.waited_at < start.wall and own > wall / 2:
                taken = int((total - own) / wall + 1 - _BUSY_SHARE)
                spare = max(len(self._cores) - self._most, 0)
                self._threads = max(self._most - max(taken - spare, 0), 1)
        return self._threads

    def _clocks(self) -> _Clocks:
        return _Clocks(time.monotonic(), time.process_time(), busy_seconds(self._cores))
