"""Starting the child processes that do what the front must not: native code and heavy imports."""

import asyncio
import os
import sys
import time
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from corral.config.model import ModelSettings
from corral.errors import ModelError
from corral.protocol import Device
from corral.store.reports import Report, read_report

_CLEANUP_SECONDS = 5
_DEVICE_CACHE_SECONDS = 60
_DEVICE_TIMEOUT_SECONDS = 60
_FORCED_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""These libraries' own thread pools would spin against ggml's."""
_DEFAULT_VARIABLES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # OpenMP's default, 100 times this, slows a model fifty-fold if another program takes a core.
    "GOMP_SPINCOUNT": "3000",
}


async def spawn(
    module: str, *arguments: object, libraries: str | None = None, **options: Any
) -> Process:
    """`libraries` is a folder with a build of llama.cpp to use instead of the binding's own."""
    variant = dict.fromkeys(("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"), libraries) if libraries else {}
    options.setdefault("stdin", DEVNULL)
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *map(str, arguments)),
        env=_DEFAULT_VARIABLES | os.environ | _FORCED_VARIABLES | variant,
        start_new_session=True,  # Ctrl-C is for the front, which lets requests finish first.
        **options,
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def ask_child(module: str, job: str, *arguments: str, libraries: str | None = None) -> bytes:
    """What a short-lived child prints. `job` says what it does, for errors."""
    child = await spawn(module, *arguments, libraries=libraries, stdout=PIPE)
    try:
        output, _ = await asyncio.wait_for(child.communicate(), _DEVICE_TIMEOUT_SECONDS)
    except TimeoutError:  # A GPU's driver can hang, and every load would wait behind it.
        raise ModelError(f"{job} took over {_DEVICE_TIMEOUT_SECONDS} s.") from None
    finally:
        with suppress(ProcessLookupError):
            child.kill()
    if status := await child.wait():
        raise ModelError(f"{job} failed: its process {describe_exit(status)}.")
    return output


async def list_devices(libraries: str | None = None) -> list[Device]:
    output = await ask_child("corral.worker.devices", "Listing the devices", libraries=libraries)
    return msgspec.json.decode(output, type=list[Device])


async def free_on_gpus(model: ModelSettings) -> list[int]:
    """The free bytes of each GPU that has memory of its own, unless the model uses no GPU."""
    devices = [] if model.cpu_only else await list_devices(model.lib_variant)
    return [each.free_memory for each in devices if each.kind == "gpu"]


class DeviceList:
    """A cache of `list_devices`, which takes a process while the console asks every second."""

    def __init__(self) -> None:
        self._listing: asyncio.Task[list[Device]] | None = None
        self._stale_at = 0.0

    async def recent(self) -> list[Device]:
        if not self._listing or (self._listing.done() and time.monotonic() > self._stale_at):
            self._listing = asyncio.create_task(list_devices())
            self._stale_at = time.monotonic() + _DEVICE_CACHE_SECONDS
        return await asyncio.shield(self._listing)


async def run_store(
    source: str, home: Path, *options: object, on_report: Callable[[Report], None] | None = None
) -> str:
    """Have a child download, import or remove a model. Returns the line that it prints."""
    arguments = (
        source,
        home,
        "--until-stdin-closes",
        *options,
        *(["--report"] if on_report else []),
    )
    child = await spawn("corral.store", *arguments, stdin=PIPE, stdout=PIPE)
    assert child.stdin
    assert child.stdout
    try:
        output = b""
        async for line in child.stdout:
            if on_report and (report := read_report(line)):
                on_report(report)
            else:
                output += line
        await child.wait()
    finally:
        child.stdin.close()  # This tells a child that is still working to clean up and exit.
        with suppress(TimeoutError):
            await asyncio.wait_for(child.wait(), _CLEANUP_SECONDS)
    answer = os.fsdecode(output).strip()
    if status := await child.wait():
        raise ModelError(answer or f"The import of {source} {describe_exit(status)}.")
    return answer
