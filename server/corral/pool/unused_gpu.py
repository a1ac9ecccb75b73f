"""Noticing a GPU that llama.cpp cannot use, since models would run on the CPU without a word."""

import asyncio
import logging
import shlex
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from corral.config.model import ModelSettings
from corral.errors import ModelError
from corral.install.build import CPU_BUILD, choose_build, toolkit_for
from corral.install.gpus import Gpu, Vendor, find_gpus
from corral.pool.children import list_devices
from corral.protocol import Device

_BACKENDS: dict[Vendor, set[str]] = {
    "NVIDIA": {"cuda", "vulkan"},
    "AMD": {"hip", "vulkan"},
    "Intel": {"sycl", "vulkan"},
    "Apple": {"metal"},
}

_log = logging.getLogger(__name__)


async def warn_of_unused_gpu(models: Iterable[ModelSettings]) -> None:
    if all(each.cpu_only or each.lib_variant for each in models):
        return
    if gpus := await asyncio.to_thread(find_gpus):
        with suppress(ModelError):  # The first load fails too, and reports why.
            if advice := await asyncio.to_thread(unused_gpu_advice, gpus, await list_devices()):
                _log.warning("%s", advice)


def unused_gpu_advice(gpus: Sequence[Gpu], devices: Sequence[Device]) -> str | None:
    """Why llama.cpp lists none of the machine's `gpus` among its `devices`, and what mends it."""
    if not gpus or any(device.kind in ("gpu", "igpu") for device in devices):
        return None
    gpu = gpus[0]
    problem = f"Models run on the CPU, and not on the {gpu.name}"
    if built_backends() & _BACKENDS[gpu.vendor]:
        return (
            f"{problem}: llama.cpp was built for it, but cannot start it. Update its driver. Check "
            "that this user may use it, and that no variable like CUDA_VISIBLE_DEVICES hides it."
        )
    first = f"Install {toolkit_for(gpu)}, and run" if choose_build(gpus) == CPU_BUILD else "Run"
    return f"{problem}: llama.cpp was not built for it. {first}: {_rebuild_command()}"


def built_backends() -> set[str]:
    """The back ends that llama.cpp was compiled with, by their libraries' names."""
    binding = find_spec("llama_cpp")
    if not (binding and binding.origin):
        return set()
    libraries = Path(binding.origin).parent.glob("lib/libggml-*")
    return {library.name.partition(".")[0].split("-")[1] for library in libraries} - {"base"}


def _rebuild_command() -> str:
    if (setup := Path(sys.prefix).parent / "scripts" / "setup").exists():
        # The empty variable drops the options that were given to earlier runs.
        return f"CMAKE_ARGS= {shlex.quote(str(setup))}"
    python = shlex.quote(sys.executable)
    return (
        f'CMAKE_ARGS="$({python} -m corral.install)" pip --python {python} install --no-deps '
        f"--no-cache-dir --force-reinstall llama-cpp-python=={version('llama-cpp-python')}"
    )
