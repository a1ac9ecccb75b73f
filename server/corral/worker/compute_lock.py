"""The lock by which the workers of one server take turns at the CPU."""

import hashlib
import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from corral.protocol import Load
from corral.system import KernelLock

_LONGEST_WAIT_SECONDS = 1.0
_FIRST_TURN_SECONDS = 0.1
"""A worker that was idle may keep the lock for this long, so that a short job waits only once."""
_LONGEST_TURN_SECONDS = 0.25
"""Four other workers can each have a turn of this length within the longest wait."""
_SHARED_SECONDS = 60
"""The CPU counts as shared for this long after a worker has had to wait."""


class ComputeLock:
    """Held while a worker computes on the CPU, by one worker of a server at a time.

    ggml's threads spin at barriers, so two workers on the same cores would each run slower than
    by taking turns. A holder that hangs never releases the lock. So a worker that has waited too
    long goes ahead without it, and ignores it until that holder has let go.
    """

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, there is nobody to take turns with."""
        self._alone = folder is None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._cores = KernelLock(folder / "cores.lock")
            self._queue = KernelLock(folder / "queue.lock")
        self._waiter = ThreadPoolExecutor(1, "lock")  # A kernel lock has no timeout of its own.
        self._overdue: Future[None] | None = None
        self._held = self._in_step = self._was_idle = False
        self._acquired_at = self._turn_seconds = 0.0
        self.waited_at = -math.inf
        """When this worker last had to wait for another."""

    def is_shared(self) -> bool:
        """Whether this worker has lately had to wait for another."""
        return time.monotonic() < self.waited_at + _SHARED_SECONDS

    @contextmanager
    def step(self) -> Iterator[None]:
        """Keep the lock from step to step, for about as long as the wait for it took.

        Were it released after every step, a worker with short steps would get next to no time.
        """
        began, self._in_step = time.monotonic(), True
        yield
        now, self._in_step = time.monotonic(), False
        step_seconds = now - max(began, self._acquired_at)
        if now + step_seconds > self._acquired_at + self._turn_seconds:
            self._release()

    def note_idle(self) -> None:
        self._release()
        self._was_idle = True

    def __enter__(self) -> None:
        if self._alone or self._held or (self._overdue and not self._overdue.done()):
            return
        asked_at = time.monotonic()
        try:
            self._acquire(blocking=False)
        except BlockingIOError:
            self.waited_at = asked_at
            if wait([self._waiter.submit(self._acquire)], _LONGEST_WAIT_SECONDS).not_done:
                self._overdue = self._waiter.submit(self._cores.release)
                return
        self._held, self._acquired_at = True, time.monotonic()
        owed = max(self._acquired_at - asked_at, _FIRST_TURN_SECONDS if self._was_idle else 0)
        self._turn_seconds, self._was_idle = min(owed, _LONGEST_TURN_SECONDS), False

    def __exit__(self, *_: object) -> None:
        if not self._in_step:
            self._release()

    def _acquire(self, *, blocking: bool = True) -> None:
        # Whoever waits holds the queue, so the worker that has just had a turn cannot push in.
        self._queue.acquire(blocking=blocking)
        self._cores.acquire(blocking=blocking)
        self._queue.release()

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._cores.release()


def cpu_lock(spec: Load) -> ComputeLock:
    """The process's one lock for its cores. Only workers with the same `cpu_mask` take turns."""
    cores = hashlib.sha256(repr(spec.cpu_mask).encode()).hexdigest()[:8]
    return _lock_in(Path(spec.lock_folder, cores) if spec.lock_folder else None)


_lock_in = cache(ComputeLock)
