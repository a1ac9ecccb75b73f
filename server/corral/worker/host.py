"""What this machine, or the container in it, lets a worker use."""

import fcntl
import hashlib
import os
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
from msgspec.structs import replace

from corral.backends.llama.devices import list_devices
from corral.errors import ModelError
from corral.protocol import Device, Load
from corral.system import core_count, free_memory

_PATIENCE_SECONDS = 1.0
_FIRST_TURN_SECONDS = 0.1
"""A worker that was idle may keep its turn for this long, so that a short job waits only once."""
_LONGEST_TURN_SECONDS = 0.25
"""Four other workers can each have a turn this long before a worker's patience runs out."""
_SHARED_SECONDS = 60


def devices() -> list[Device]:
    # ggml calls all of the host's memory free.
    return [
        replace(device, free_memory=free_memory()) if device.kind == "cpu" else device
        for device in list_devices()
    ]


def thread_count(spec: Load) -> int:
    return spec.n_threads or len(spec.cpu_mask) or core_count()


def cpu_turn(spec: Load) -> "ComputeLock":
    """The worker's loop and its engine get the same one."""
    cores = hashlib.sha256(repr(spec.cpu_mask).encode()).hexdigest()[:8]
    return _turn_in(Path(spec.turns_folder, cores)) if spec.turns_folder else ComputeLock(None)


@cache
def _turn_in(folder: Path) -> "ComputeLock":
    return ComputeLock(folder)


def confine(cores: Collection[int]) -> None:
    """Keep this process's threads, and those that they start, on `cores`, if any are named."""
    if not cores:
        return
    if not hasattr(os, "sched_setaffinity"):
        raise ModelError("cpu_mask needs Linux.")
    if missing := set(cores) - (allowed := os.sched_getaffinity(0)):
        raise ModelError(f"cpu_mask names core {min(missing)}. The cores are {sorted(allowed)}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


class ComputeLock:
    """Held while a worker computes on the CPU, by one worker of a server at a time.

    ggml's threads spin at barriers, so two workers on the same cores would each run slower than
    by taking turns. File locks are released however their holder dies, but not if it hangs. So a
    worker whose patience runs out goes ahead, and takes no turns until that holder has let go.
    """

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, there is nobody to take turns with."""
        self._alone = folder is None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._cores = os.open(folder / "cores.lock", os.O_CREAT, 0o600)
            self._queue = os.open(folder / "queue.lock", os.O_CREAT, 0o600)
        self._waiter = ThreadPoolExecutor(1, "turn")  # flock itself has no time limit.
        self._overdue: Future[None] | None = None
        self._held = self._in_step = self._rested = False
        self._taken_at = self._length = self._shared_until = 0.0

    def is_shared(self) -> bool:
        """Whether this worker has lately had to wait for another."""
        return time.monotonic() < self._shared_until

    @contextmanager
    def step(self) -> Iterator[None]:
        """A turn that is taken within steps lasts about as long as the wait for it did.

        Were it passed on after every step, a worker with short steps would get next to no time.
        """
        began, self._in_step = time.monotonic(), True
        yield
        now, self._in_step = time.monotonic(), False
        next_step = now - max(began, self._taken_at)
        if now + next_step > self._taken_at + self._length:
            self._pass_on()

    def rest(self) -> None:
        """Note that the worker has no more steps to take for now."""
        self._pass_on()
        self._rested = True

    def __enter__(self) -> None:
        if self._alone or self._held or (self._overdue and not self._overdue.done()):
            return
        asked = time.monotonic()
        try:
            self._take(fcntl.LOCK_NB)
        except BlockingIOError:
            self._shared_until = asked + _SHARED_SECONDS
            if wait([self._waiter.submit(self._take)], _PATIENCE_SECONDS).not_done:
                self._overdue = self._waiter.submit(self._give_up)
                return
        self._held, self._taken_at = True, time.monotonic()
        owed = max(self._taken_at - asked, _FIRST_TURN_SECONDS if self._rested else 0)
        self._length, self._rested = min(owed, _LONGEST_TURN_SECONDS), False

    def __exit__(self, *_: object) -> None:
        if not self._in_step:
            self._pass_on()

    def _pass_on(self) -> None:
        if self._held:
            self._held = False
            self._give_up()

    def _take(self, flags: int = 0) -> None:
        # Whoever waits holds the queue, so the worker that has just had a turn cannot push in.
        fcntl.flock(self._queue, fcntl.LOCK_EX | flags)
        fcntl.flock(self._cores, fcntl.LOCK_EX | flags)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def _give_up(self) -> None:
        fcntl.flock(self._cores, fcntl.LOCK_UN)
