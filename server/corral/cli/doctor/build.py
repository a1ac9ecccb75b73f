"""Checking llama.cpp's build, corral's kernels and the devices, in processes that may crash."""

import asyncio
import os
from importlib.util import find_spec
from shutil import which

import msgspec

from corral.cli.doctor.report import Report
from corral.cli.output import size
from corral.errors import ModelError
from corral.install.gpus import find_gpus
from corral.pool.children import ask_child, list_devices
from corral.pool.unused_gpu import built_backends, unused_gpu_advice
from corral.protocol import Device

_REBUILD = "Build it again with: scripts/setup --no-cache --reinstall-package llama-cpp-python"
_NATIVE_PREFIXES = ("CUDA_", "HIP_", "ROCR_", "HSA_", "GGML_", "LLAMA_", "OMP_", "GOMP_")


class _Build(msgspec.Struct):
    version: str
    features: list[str]
    kernels: list[str]
    obstacle: str | None


async def check_build(report: Report) -> None:
    report.fact("Back ends", *sorted(built_backends()))
    speech = ["espeak-ng", "ffmpeg"]
    report.fact("Speech", find_spec("onnxruntime") and "the speech extra", *filter(which, speech))
    report.fact("Variables set", *sorted(n for n in os.environ if n.startswith(_NATIVE_PREFIXES)))
    try:
        answer = await ask_child("corral.worker.build_report", "Starting llama.cpp")
    except ModelError as error:
        report.problem(f"{error} It may have been built on another machine. {_REBUILD}")
        return
    build = msgspec.json.decode(answer, type=_Build)
    report.fact("llama.cpp", build.version, " ".join(build.features))
    report.fact("CPU kernels", *build.kernels)
    if build.obstacle:
        report.problem(f"corral's CPU kernels cannot run, because {build.obstacle}.")
    if "avx2" in build.kernels and "AVX2" not in build.features:
        report.problem(
            "llama.cpp was built without AVX2, which this CPU has. SOURCE_DATE_EPOCH or CMAKE_ARGS "
            f"can cause that. {_REBUILD}"
        )


async def check_devices(report: Report) -> list[Device]:
    gpus = await asyncio.to_thread(find_gpus)
    report.fact("GPUs", *(gpu.name for gpu in gpus))
    try:
        devices = await list_devices()
    except ModelError as error:
        report.problem(error.message)
        return []
    for each in (device for device in devices if device.kind != "cpu"):
        memory = f"{size(each.free_memory)} of {size(each.total_memory)} free"
        report.fact(f"Device {each.name}", each.description, each.kind, memory)
    if advice := unused_gpu_advice(gpus, devices):
        report.problem(advice)
    return devices
