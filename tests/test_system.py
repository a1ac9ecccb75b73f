import subprocess
import sys

import pytest

from corral import system
from corral.errors import ModelError

GIB = 2**30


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
