"""Everything that differs between operating systems: memory, cores, priorities, limits and locks.

Every process imports this module, so it imports nothing heavy.
"""

import ctypes
import fcntl
import math
import mmap
import os
import platform
import re
import resource
import signal
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from corral.errors import ModelError

CAN_CONFINE = psutil.LINUX
"""Whether a process can be kept on some of the cores."""
CPU_LIMIT_STATUS = -signal.SIGPROF
"""The exit status of a process that `limit_cpu_time` has ended."""

_CGROUP = Path("/sys/fs/cgroup")
_DEVICES = Path("/sys/devices")
_EFFICIENCY_SHARE = 0.6
"""A core with less than this share of the fastest one's capacity is an efficiency core."""
_MACOS_OPEN_FILES = 10_240
_GLIBC = ctypes.CDLL(None) if psutil.LINUX and platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def free_memory() -> int:
    """The bytes that are available on this machine, or in this container if that has fewer."""
    free: int = psutil.virtual_memory().available
    for group in _cgroups():
        with suppress(OSError, ValueError):  # A group without a limit has no file, or "max".
            limit = int((group / "memory.max").read_text())
            stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            # The rest of what the group is charged for is page cache, which the kernel gives back.
            free = min(free, limit - int(stat["anon"]) - int(stat["shmem"]))
    return free


def private_memory(pid: int) -> int:
    """A process's resident bytes, less (on Linux) its mapped files. It is 0 after its exit."""
    with suppress(psutil.NoSuchProcess):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def use_one_heap() -> None:
    """glibc can shrink only its first heap. This must be called before any thread starts."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def return_freed_blocks(least_bytes: int) -> None:
    """glibc would keep a freed block in its thread's own heap, where no other could use it."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, least_bytes)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 4 * least_bytes)


def huge_pages(size: int) -> mmap.mmap:
    """Zeroed memory, which takes room only once it is written. On Linux its pages are large."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if psutil.LINUX:
        with suppress(OSError):  # The kernel was built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def core_count(cores: Collection[int] = ()) -> int:
    """How many threads should compute on `cores`, or on all that this process may use."""
    count = len(physical_cores(cores))
    for group in _cgroups():
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            count = min(count, math.ceil(quota / period))
    return count


def physical_cores(cores: Collection[int] = ()) -> list[list[int]]:
    """The performance cores among `cores`, or among all, each as a list of its hardware threads.

    Threads that compute in lockstep all wait for the slowest. That would be one on an efficiency
    core, or one that shares its core with another.
    """
    if not psutil.LINUX:
        count = int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), "little")
        return [[core] for core in range(count or psutil.cpu_count(logical=False) or 1)]
    usable = set(cores or allowed_cores())
    siblings: dict[int, list[int]] = {}
    for core in sorted(usable - _efficiency_cores(usable) or usable):
        listed = _numbers_in(_DEVICES / f"system/cpu/cpu{core}/topology/thread_siblings_list")
        siblings.setdefault(min(listed, default=core), []).append(core)
    return list(siblings.values())


def best_cores(cores: Collection[int], count: int) -> list[int]:
    """Where that many threads compute best: each on a performance core, while there are any."""
    firsts = [threads[0] for threads in physical_cores(cores)]
    return [*firsts, *sorted(set(cores or allowed_cores()).difference(firsts))][:count]


def numa_nodes() -> list[set[int]]:
    """The cores that are nearest to each bank of memory. Outside Linux, the list is empty."""
    return list(map(_numbers_in, sorted(_DEVICES.glob("system/node/node*/cpulist"))))


def cpu_name() -> str:
    if not psutil.LINUX:
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return name[1] if name else platform.machine()


def is_emulated() -> bool:
    """Whether this is a program for Intel's CPUs that Rosetta runs on Apple's."""
    return psutil.MACOS and any(_sysctl("sysctl.proc_translated"))


def allowed_cores() -> Collection[int]:
    return os.sched_getaffinity(0) if psutil.LINUX else range(os.cpu_count() or 1)


def busy_seconds(cores: Collection[int]) -> float:
    """How long these cores have worked in all, leaving out programs that have a low priority."""
    times = psutil.cpu_times(percpu=True)
    return sum(times[core].user + times[core].system for core in cores if core < len(times))


def confine_to(cores: Collection[int]) -> None:
    """Keep this process's threads, and those that they start, on `cores`."""
    if not CAN_CONFINE:
        raise ModelError("cpu_mask needs Linux.")
    if missing := set(cores).difference(allowed := allowed_cores()):
        raise ModelError(f"cpu_mask names core {min(missing)}. The cores are {sorted(allowed)}.")
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)


def lower_thread_priority(niceness: int) -> None:
    """This does nothing outside Linux, where all threads of a process have one priority."""
    if psutil.LINUX:
        os.nice(niceness)


def lower_process_priority(pid: int, niceness: int) -> None:
    """The change is permanent, since only root can raise a priority."""
    with suppress(psutil.Error, OSError):
        threads = psutil.Process(pid).threads() if psutil.LINUX else []
        for target in {pid, *(thread.id for thread in threads)}:
            os.setpriority(os.PRIO_PROCESS, target, niceness)


def limit_cpu_time(seconds: float) -> None:
    """End this process after so much more CPU time. Each call replaces the earlier limit."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def limit_memory(size: int) -> None:
    """Make allocations fail beyond `size` bytes (on Linux), without a core dump if that aborts."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if psutil.LINUX:
        with suppress(ValueError):  # The operator's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (size, size))


def raise_open_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = _MACOS_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def terminate_main_thread() -> None:
    """Send SIGTERM to that thread alone, so that it interrupts a blocking call there."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


class KernelLock:
    """A lock between processes, which the kernel hands over at once, even if its holder dies."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_CREAT, 0o600)

    def acquire(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def try_acquire(self, *, shared: bool = False) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        with suppress(BlockingIOError):
            fcntl.flock(self._descriptor, mode | fcntl.LOCK_NB)
            return True
        return False

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)


def _efficiency_cores(cores: Collection[int]) -> set[int]:
    """Linux lists Intel's by name, and gives each of Arm's cores a capacity."""
    folder = _DEVICES / "system/cpu"
    capacities = {core: sum(_numbers_in(folder / f"cpu{core}/cpu_capacity")) for core in cores}
    least = _EFFICIENCY_SHARE * max(capacities.values())
    slow = {core for core, capacity in capacities.items() if capacity < least}
    return slow | _numbers_in(_DEVICES / "cpu_atom/cpus")


def _numbers_in(path: Path) -> set[int]:
    """Read a list in the kernel's form, such as `0-3,6`. A file that is missing lists nothing."""
    with suppress(OSError):
        spans = re.findall(r"(\d+)(?:-(\d+))?", path.read_text())
        return {each for first, last in spans for each in range(int(first), int(last or first) + 1)}
    return set()


def _sysctl(name: str) -> bytes:
    """One of macOS's values. It is empty if this Mac lacks it."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    read = ctypes.CDLL(None).sysctlbyname
    failed = read(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _cgroups() -> list[Path]:
    """This process's version 2 control group and those above it, each of which may set a limit."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [_CGROUP / group for group in (own, *own.parents)]
    return []
