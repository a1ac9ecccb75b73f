"""The lock by which the workers of one server take turns at the CPU."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from corral.protocol import Load
from corral.protocol.background import BACKGROUND_PRICE
from corral.system import KernelLock, best_cores, core_count

_LONGEST_WAIT_SECONDS = 1.0
_FIRST_TURN_SECONDS = 0.1
"""A worker that was idle may keep the lock for this long, so that a short job waits only once."""
_LONGEST_TURN_SECONDS = 0.25
"""Four other workers can each have a turn of this length within the longest wait."""
_SHARED_SECONDS = 60
"""The CPU counts as shared for this long after a worker has had to wait."""


class _Core(NamedTuple):
    lock: KernelLock
    queue: KernelLock
    """Whoever waits for the core holds this, so one that has just had a turn cannot push in."""


class _CoreLocks:
    """Takes any `needed` of some cores, each of which is a pair of files that all workers lock."""

    def __init__(self, folder: Path, cores: Sequence[int], needed: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._cores = {
            core: _Core(KernelLock(folder / f"{core}.lock"), KernelLock(folder / f"{core}.queue"))
            for core in cores
        }
        self._needed = needed
        self._chosen = list(cores[:needed])
        """The cores that it holds, has last held, or is about to wait for."""

    def try_acquire(self) -> bool:
        candidates, taken = dict.fromkeys([*self._chosen, *self._cores]), list[int]()
        for core in candidates:
            lock, queue = self._cores[core]
            if queue.try_acquire():
                taken += [core] if lock.try_acquire() else []
                queue.release()
            if len(taken) == self._needed:
                self._chosen = taken
                return True
        for core in taken:
            self._cores[core].lock.release()
        self._chosen = list(dict.fromkeys([*taken, *candidates]))[: self._needed]
        return False

    def acquire(self) -> None:
        """All workers wait for files in the same order, so that no two wait for each other."""
        cores = [self._cores[core] for core in sorted(self._chosen)]
        for core in cores:
            core.queue.acquire()
        for core in cores:
            core.lock.acquire()
        for core in cores:
            core.queue.release()

    def release(self) -> None:
        for core in self._chosen:
            self._cores[core].lock.release()


class ComputeLock:
    """Held while a worker computes. It keeps a core for each thread from the other workers.

    ggml's threads spin at barriers, so two workers on the same cores would each run slower than
    by taking turns. A holder that hangs never releases the lock. So a worker that has waited too
    long goes ahead without it, and ignores it until that holder has let go.
    """

    def __init__(self, folder: Path | None, cores: Sequence[int] = (0,), needed: int = 1) -> None:
        """Without a folder, there is nobody to take turns with."""
        self._alone = folder is None
        if folder:
            self._cores = _CoreLocks(folder, cores, needed)
            self._interactive = KernelLock(folder / "interactive.lock")
            """Every worker that has interactive work for the CPU holds a share of it."""
        self._waiter = ThreadPoolExecutor(1, "lock")  # A kernel lock has no timeout of its own.
        self._overdue: Future[None] | None = None
        self._held = self._in_step = self._was_idle = self._in_background = False
        self._acquired_at = self._turn_seconds = 0.0
        self.waited_at = -math.inf
        """When this worker last had to wait for another."""
        self._rest_ends_at = -math.inf

    def is_shared(self) -> bool:
        """Whether this worker has lately had to wait for another."""
        return time.monotonic() < self.waited_at + _SHARED_SECONDS

    @contextmanager
    def step(self, *, in_background: bool = False) -> Iterator[None]:
        """Keep the lock from step to step, for about as long as the wait for it took.

        Were it released after every step, a worker with short steps would get next to no time.
        """
        began, self._in_step, self._in_background = time.monotonic(), True, in_background
        yield
        now, self._in_step = time.monotonic(), False
        step_seconds = now - max(began, self._acquired_at)
        gives_way = in_background and self.waited_at >= began and self._others_are_interactive()
        self._rest_ends_at = now + BACKGROUND_PRICE * step_seconds if gives_way else -math.inf
        if gives_way or now + step_seconds > self._acquired_at + self._turn_seconds:
            self._release()

    def rest_seconds(self) -> float:
        """How much longer background work should leave the CPU to others' interactive work."""
        left = self._rest_ends_at - time.monotonic()
        return left if left > 0 and self._others_are_interactive() else 0.0

    def note_idle(self) -> None:
        self._release()
        if not self._alone:
            self._interactive.release()
        self._was_idle = True

    def __enter__(self) -> None:
        if self._alone or self._held or (self._overdue and not self._overdue.done()):
            return
        if self._in_step and not self._in_background:
            self._interactive.try_acquire(shared=True)
        else:
            self._interactive.release()
        asked_at = time.monotonic()
        if not self._cores.try_acquire():
            self.waited_at = asked_at
            if wait([self._waiter.submit(self._cores.acquire)], _LONGEST_WAIT_SECONDS).not_done:
                self._overdue = self._waiter.submit(self._cores.release)
                return
        self._held, self._acquired_at = True, time.monotonic()
        owed = max(self._acquired_at - asked_at, _FIRST_TURN_SECONDS if self._was_idle else 0)
        self._turn_seconds, self._was_idle = min(owed, _LONGEST_TURN_SECONDS), False

    def __exit__(self, *_: object) -> None:
        if not self._in_step:
            self._release()

    def _others_are_interactive(self) -> bool:
        is_unshared = self._interactive.try_acquire()
        self._interactive.release()
        return not is_unshared

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._cores.release()


def cpu_lock(spec: Load) -> ComputeLock:
    """The process's one lock for its cores."""
    threads = spec.n_threads or len(spec.cpu_mask)
    return _cpu_lock(spec.lock_folder, tuple(spec.cpu_mask), threads, spec.cpu_strict)


@cache
def _cpu_lock(folder: str | None, mask: tuple[int, ...], threads: int, strict: bool) -> ComputeLock:
    """Threads that are not pinned move to whichever cores are free, so any of those will do."""
    available = core_count(mask)
    threads = threads or available
    cores = best_cores(mask, threads if strict else max(threads, available))
    return ComputeLock(Path(folder, "cores") if folder else None, cores, min(threads, len(cores)))
