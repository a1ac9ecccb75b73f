"""Choosing the back end that llama.cpp is compiled with, from the GPUs and the compilers here."""

import os
import platform
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from corral.install.gpus import Gpu, Vendor, find_tool, tool_output

_SWITCHES = {
    "GGML_CUDA": "CUDA",
    "GGML_HIP": "ROCm",
    "GGML_VULKAN": "Vulkan",
    "GGML_SYCL": "SYCL",
    "GGML_MUSA": "MUSA",
    "GGML_CANN": "CANN",
    "GGML_OPENCL": "OpenCL",
}
_VULKAN_TOOLS = "Vulkan's build tools (`apt install glslc libvulkan-dev spirv-headers`)"
_TOOLKITS: dict[Vendor, str] = {
    "NVIDIA": "a full CUDA toolkit that supports it (https://developer.nvidia.com/cuda-downloads)",
    "AMD": f"ROCm 6.3 or later with hipBLAS, or {_VULKAN_TOOLS}",
    "Intel": _VULKAN_TOOLS,
    "Apple": "Apple's command line tools (`xcode-select --install`)",
}


@dataclass(frozen=True)
class Build:
    backend: str
    options: tuple[str, ...] = ()
    """What CMake needs for it, besides the user's own options."""


CPU_BUILD = Build("the CPU")


def choose_build(gpus: Sequence[Gpu], cmake_args: str = "") -> Build:
    """A back end that `cmake_args` turns on is the choice, and one that they turn off is not."""
    defined = re.findall(r"-D\s*(\w+)(?::\w+)?=[\"']?(\w*)", cmake_args)
    switches = {_SWITCHES[name]: _is_on(value) for name, value in defined if name in _SWITCHES}
    if chosen := [backend for backend, is_on in switches.items() if is_on]:
        return Build(" and ".join(chosen))
    if platform.system() == "Darwin":
        return Build("Metal")  # llama-cpp-python always builds it there.
    builds = (attempt(gpus) for attempt in (_cuda, _rocm, _vulkan))
    return next((each for each in builds if each and each.backend not in switches), CPU_BUILD)


def toolkit_for(gpu: Gpu) -> str:
    """What must be installed before llama.cpp can be compiled for `gpu`."""
    return _TOOLKITS[gpu.vendor]


def cmake_arguments(build: Build, cmake_args: str) -> str:
    """The user's own come last, so that they win."""
    return f"{shlex.join(['-DGGML_RPC=ON', *build.options])} {cmake_args}".strip()


def _is_on(value: str) -> bool:
    return value.upper() in {"1", "ON", "TRUE", "YES", "Y"}


def _cuda(gpus: Sequence[Gpu]) -> Build | None:
    """Compiling only for the cards that are here takes a fraction of the time."""
    cards = {int(gpu.architecture) for gpu in gpus if gpu.vendor == "NVIDIA"}
    if not cards or not (nvcc := find_tool(os.environ.get("CUDACXX") or "nvcc")):
        return None
    known = set(map(int, re.findall(r"compute_(\d+)", tool_output(nvcc, "--list-gpu-arch"))))
    targets = {f"{card}-real" for card in cards & known}
    for card in cards - known:
        # The driver compiles the portable code of an older generation for a card that is newer
        # than the toolkit. llama.cpp's code for generations after 90 is not portable.
        if older := [each for each in known if each <= min(card, 90)]:
            targets.add(f"{max(older)}-virtual")
    if not (targets and _finds_headers(nvcc, "cublas_v2.h")):  # cuBLAS is a package of its own.
        return None
    architectures = f"-DCMAKE_CUDA_ARCHITECTURES={';'.join(sorted(targets))}"
    return Build("CUDA", ("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", architectures))


def _rocm(gpus: Sequence[Gpu]) -> Build | None:
    targets = {gpu.architecture for gpu in gpus if gpu.vendor == "AMD" and gpu.architecture}
    version = re.match(r"(\d+)\.(\d+)", tool_output("hipconfig", "--version")) if targets else None
    if not version or (int(version[1]), int(version[2])) < (6, 3):
        return None
    if not Path(tool_output("hipconfig", "--rocmpath"), "include/hipblas").exists():
        return None
    compiler = f"-DCMAKE_HIP_COMPILER={tool_output('hipconfig', '--hipclangpath')}/clang"
    return Build("ROCm", ("-DGGML_HIP=ON", compiler, f"-DGPU_TARGETS={';'.join(sorted(targets))}"))


def _vulkan(gpus: Sequence[Gpu]) -> Build | None:
    if not gpus or not find_tool("glslc"):
        return None
    headers = ("vulkan/vulkan.h", "spirv/unified1/spirv.hpp")
    if os.environ.get("VULKAN_SDK") or _finds_headers("c++", *headers):
        return Build("Vulkan", ("-DGGML_VULKAN=ON",))
    return None


def _finds_headers(compiler: str, *headers: str) -> bool:
    included = (word for header in headers for word in ("-include", header))
    return bool(tool_output(compiler, "-M", "-x", "c++", *included, os.devnull))
