"""What this machine, or the container in it, has to give."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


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


def _cgroups() -> list[Path]:
    """This process's version 2 control group and those above it, each of which may set a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [_CGROUP / group for group in (own, *own.parents)]
    return []
