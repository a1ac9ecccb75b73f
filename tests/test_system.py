import subprocess
import sys

import pytest

from corral import system
from corral.errors import ModelError

GIB = 2**30
HYBRID_INTEL = {
    **{f"system/cpu/cpu{n}/topology/thread_siblings_list": "0-1" for n in (0, 1)},
    **{f"system/cpu/cpu{n}/topology/thread_siblings_list": "2,3" for n in (2, 3)},
    "cpu_atom/cpus": "4-7",
}
BIG_LITTLE = {
    f"system/cpu/cpu{n}/cpu_capacity": capacity
    for n, capacity in enumerate([414] * 4 + [870] * 3 + [1024])
}


def run(program):
    command = [sys.executable, "-c", f"from corral.system import *\n{program}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_containers_limits_count(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 999999\nshmem 24\n")
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(system, "_cgroups", lambda: [tmp_path / "unlimited", tmp_path])
    assert (system.free_memory(), system.core_count()) == (GIB - 1024, 1)


def test_a_process_ends_at_its_limit_of_cpu_time():
    assert run("limit_cpu_time(0.01)\nwhile True: pass").returncode == system.CPU_LIMIT_STATUS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit memory")
def test_a_process_cannot_pass_its_limit_of_memory():
    assert "MemoryError" in run("limit_memory(2**28)\nbytearray(2**29)").stderr


def test_a_core_that_is_not_there_is_refused():
    with pytest.raises(ModelError, match="cpu_mask"):
        system.confine_to([100_000])


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (HYBRID_INTEL, range(8), [[0, 1], [2, 3]]),
        (HYBRID_INTEL, [0, 1], [[0, 1]]),
        (HYBRID_INTEL, [6, 7], [[6], [7]]),
        (BIG_LITTLE, range(8), [[4], [5], [6], [7]]),
        ({}, range(2), [[0], [1]]),
    ],
)
def test_only_whole_performance_cores_count(tmp_path, monkeypatch, files, allowed, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system.psutil, "LINUX", True)
    monkeypatch.setattr(system, "_DEVICES", tmp_path)
    monkeypatch.setattr(system, "_cgroups", list)
    monkeypatch.setattr(system, "allowed_cores", lambda: allowed)
    assert (system.physical_cores(), system.core_count()) == (expected, len(expected))
    assert system.best_cores((), len(expected)) == [threads[0] for threads in expected]
    assert sorted(system.best_cores((), 100)) == list(allowed)


def test_a_mac_pins_threads_to_its_performance_cores_without_a_mask(monkeypatch):
    monkeypatch.setattr(system.psutil, "LINUX", False)
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 10)
    monkeypatch.setattr(system, "_sysctl", {"hw.perflevel0.physicalcpu": b"\4\0\0\0"}.get)
    assert system.best_cores(system.allowed_cores(), len(system.physical_cores())) == [0, 1, 2, 3]
