"""`scripts/setup`, with a stand-in for uv that notes what it is asked to build."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.stand_ins import CUDA_13, RTX_4090, stand_in

ROOT = Path(__file__).parents[2]
UV = """#!/bin/sh
cat >/dev/null
printf '%s\\n%s\\n' "$CMAKE_ARGS" "$*"
[ -z "${FAIL-}" ] && install -m 755 /dev/null .venv/bin/corral
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac always gets Metal")


class Run(NamedTuple):
    said: str
    options: list[str]
    rebuilds: bool
    cache_label: str


@pytest.fixture
def clone(tmp_path):
    clone = tmp_path / "a clone"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    (clone / "server").symlink_to(ROOT / "server")
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / ".venv/bin/python").symlink_to(Path(sys.executable).resolve())  # It has no packages.
    for program in ("uv", "nvidia-smi", "nvcc", "rocminfo"):
        stand_in(clone / "bin", program, status=1)
    stand_in(clone / "bin", "c++", status=1)
    (clone / "bin/uv").write_text(UV)
    return clone


def setup(clone, **variables):
    env = {"PATH": f"{clone / 'bin'}:{os.environ['PATH']}", **variables}
    done = subprocess.run([clone / "scripts/setup"], env=env, capture_output=True, text=True)
    assert done.returncode == ("FAIL" in variables), done.stderr
    options, arguments = map(shlex.split, done.stdout.splitlines())
    label = arguments[arguments.index("--config-settings-package") + 1]
    return Run(done.stderr, options, "--reinstall-package" in arguments, label)


def test_it_builds_for_what_is_there_and_again_when_that_changes(clone):
    first = setup(clone)
    lean = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={clone}/scripts/lean.cmake"
    assert first.options == [lean, "-DGGML_RPC=ON"]
    assert "built for the CPU.\nCompiling" in first.said

    stand_in(clone / "bin", "nvidia-smi", RTX_4090)
    no_toolkit = setup(clone)
    assert "To use the NVIDIA GeForce RTX 4090, install a full CUDA toolkit" in no_toolkit.said
    assert (no_toolkit.rebuilds, no_toolkit.cache_label) == (False, first.cache_label)

    stand_in(clone / "bin", "nvcc", CUDA_13)
    assert "docs/troubleshooting.md" in setup(clone, FAIL="1").said
    cuda = setup(clone)
    assert "built for CUDA" in cuda.said
    assert (cuda.rebuilds, "-DGGML_CUDA=ON" in cuda.options) == (True, True)
    assert cuda.cache_label != first.cache_label
    assert not setup(clone).rebuilds


def test_a_users_options_are_kept_until_they_are_set_again(clone):
    setup(clone)
    given = setup(clone, CMAKE_ARGS="-DGGML_VULKAN=ON -DFLAGS='-a -b'")
    assert (given.rebuilds, given.options[-2:]) == (True, ["-DGGML_VULKAN=ON", "-DFLAGS=-a -b"])
    kept = setup(clone)
    assert (kept.rebuilds, kept.options) == (False, given.options)
    assert "built for Vulkan, with CMAKE_ARGS=" in kept.said
    dropped = setup(clone, CMAKE_ARGS="")
    assert (dropped.rebuilds, dropped.options[1:]) == (True, ["-DGGML_RPC=ON"])
