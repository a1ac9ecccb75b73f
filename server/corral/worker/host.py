"""What this machine, or the container in it, lets a worker use."""

import fcntl
import math
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from corral.errors import ModelError
from corral.llama.devices import list_devices
from corral.protocol import Device

_CGROUP = Path("/sys/fs/cgroup")


def devices() -> list[Device]:
    # ggml calls all of the host's memory free.
    return [
        replace(device, free_memory=free_memory()) if device.kind == "cpu" else device
        for device in list_devices()
    ]


def free_memory() -> int:
    free: int = psutil.virtual_memory().available
    for group in _cgroups():
        with suppress(OSError, ValueError):  # A group without a limit has no file, or "max".
            limit = int((group / "memory.max").read_text())
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            # The rest of what the group is charged for is page cache, which the kernel gives back.
            free = min(free, limit - int(stat["anon"]) - int(stat["shmem"]))
    return free


def core_count() -> int:
    """Physical cores: a second thread on one only spins against the first."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            cores = min(cores, math.ceil(quota / period))
    return cores


def confine(cores: Collection[int]) -> None:
    """Keep this process's threads, and those that they start, on `cores`."""
    if not hasattr(os, "sched_setaffinity"):
        raise ModelError("cpu_mask needs Linux.")
    if missing := set(cores) - (allowed := os.sched_getaffinity(0)):
        raise ModelError(f"cpu_mask names core {min(missing)}. The cores are {sorted(allowed)}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


def _cgroups() -> list[Path]:
    """This process's version 2 control group and those above it, each of which may set a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [_CGROUP / group for group in (own, *own.parents)]
    return []


class Turn:
    """Held while a worker computes on the CPU, by one worker of a server at a time.

    ggml's threads spin at barriers, so two workers on the same cores would each run many times
    slower than by taking turns. File locks are released however their holder dies.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._cores = os.open(folder / "cores.lock", os.O_CREAT, 0o600)
        self._queue = os.open(folder / "queue.lock", os.O_CREAT, 0o600)

    def __enter__(self) -> None:
        # Whoever waits holds the queue, so the worker that has just had a turn cannot push in.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._cores, fcntl.LOCK_UN)
