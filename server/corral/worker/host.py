"""What this machine, or the container in it, lets a worker use."""

import fcntl
import hashlib
import os
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import psutil
from msgspec.structs import replace

from corral.errors import ModelError
from corral.llama.devices import list_devices
from corral.machine import core_count, free_memory
from corral.protocol import Device, Load

_PATIENCE_SECONDS = 1.0


def devices() -> list[Device]:
    # ggml calls all of the host's memory free.
    return [
        replace(device, free_memory=free_memory()) if device.kind == "cpu" else device
        for device in list_devices()
    ]


def thread_count(spec: Load) -> int:
    return spec.n_threads or len(spec.cpu_mask) or core_count()


def cpu_turn(spec: Load) -> AbstractContextManager[object]:
    cores = hashlib.sha256(repr(spec.cpu_mask).encode()).hexdigest()[:8]
    return Turn(Path(spec.turns_folder, cores)) if spec.turns_folder else nullcontext()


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


class Turn:
    """Held while a worker computes on the CPU, by one worker of a server at a time.

    ggml's threads spin at barriers, so two workers on the same cores would each run slower than
    by taking turns. File locks are released however their holder dies, but not if it hangs. So a
    worker whose patience runs out goes ahead, and takes no turns until that holder has let go.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._cores = os.open(folder / "cores.lock", os.O_CREAT, 0o600)
        self._queue = os.open(folder / "queue.lock", os.O_CREAT, 0o600)
        self._waiter = ThreadPoolExecutor(1, "turn")  # flock itself has no time limit.
        self._overdue: Future[None] | None = None

    def __enter__(self) -> None:
        if self._overdue and not self._overdue.done():
            return
        self._overdue = None
        try:
            self._take(fcntl.LOCK_NB)
        except BlockingIOError:
            if wait([self._waiter.submit(self._take)], _PATIENCE_SECONDS).not_done:
                self._overdue = self._waiter.submit(self._give_up)

    def __exit__(self, *_: object) -> None:
        if not self._overdue:
            self._give_up()

    def _take(self, flags: int = 0) -> None:
        # Whoever waits holds the queue, so the worker that has just had a turn cannot push in.
        fcntl.flock(self._queue, fcntl.LOCK_EX | flags)
        fcntl.flock(self._cores, fcntl.LOCK_EX | flags)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def _give_up(self) -> None:
        fcntl.flock(self._cores, fcntl.LOCK_UN)
