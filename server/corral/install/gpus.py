"""The GPUs that this machine's drivers report, whatever llama.cpp was built for."""

import platform
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_TOOL_FOLDERS = ("/usr/lib/wsl/lib", "/usr/local/cuda/bin", "/opt/cuda/bin", "/opt/rocm/bin")
"""Where the vendors' installers put their programs, without adding them to the PATH."""
_TOOL_SECONDS = 20
_RENDER_NODES = Path("/dev/dri")
_DRM = Path("/sys/class/drm")
_AMD, _INTEL = 0x1002, 0x8086
_LEAST_CARD_MEMORY = 3 * 2**30

Vendor = Literal["NVIDIA", "AMD", "Intel", "Apple"]


@dataclass(frozen=True)
class Gpu:
    vendor: Vendor
    name: str
    architecture: str = ""
    """What the vendor's compiler calls it, such as `89` or `gfx1100`, if its tools have told."""


def find_gpus() -> list[Gpu]:
    """Graphics built into a PC's processor are left out, since they seldom beat its cores."""
    if platform.system() == "Darwin":
        return [Gpu("Apple", "Apple silicon")] if platform.machine() == "arm64" else []
    return _nvidia_gpus() + (_rocm_gpus() or _cards(_AMD)) + _cards(_INTEL)


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=":".join(_TOOL_FOLDERS))


def tool_output(name: str, *arguments: str) -> str:
    """What a program prints. It is empty if the program is missing, fails or hangs."""
    if program := find_tool(name):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(
                [program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                check=True,
                errors="replace",
                timeout=_TOOL_SECONDS,
            ).stdout.strip()
    return ""


def _nvidia_gpus() -> list[Gpu]:
    table = tool_output("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"^(.+), (\d+)\.(\d)$", table, re.MULTILINE)
    return [Gpu("NVIDIA", name, major + minor) for name, major, minor in rows]


def _rocm_gpus() -> list[Gpu]:
    agent = r"^ *Name: +(gfx\w+) *\n.*\n *Marketing Name: *(.*?) *$"
    agents = re.findall(agent, tool_output("rocminfo"), re.MULTILINE)
    return [Gpu("AMD", name or target, target) for target, name in agents]


def _cards(vendor: int) -> list[Gpu]:
    """A container sees all of its host's cards in /sys, but in /dev only those that it may use."""
    cards = []
    for node in sorted(_RENDER_NODES.glob("renderD*")):
        device = (_DRM / node.name / "device").resolve()
        with suppress(OSError, ValueError):
            if int((device / "vendor").read_text(), 16) != vendor:
                continue
            if vendor == _INTEL and not device.name.startswith("0000:00:"):  # The processor's bus.
                cards.append(Gpu("Intel", f"Intel GPU at {device.name}"))
            elif int((device / "mem_info_vram_total").read_text()) >= _LEAST_CARD_MEMORY:
                cards.append(Gpu("AMD", f"AMD GPU at {device.name}"))
    return cards
