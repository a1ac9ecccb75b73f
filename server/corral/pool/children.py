"""Starting the child processes that do what the front must not: native code and heavy imports."""

import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from corral.config.sources import Source, parse_source
from corral.errors import ModelError
from corral.protocol import Device
from corral.store.catalog import locate, locate_adapter, locate_projector

_CLEARING_SECONDS = 5
_DEVICES_KEPT_SECONDS = 60
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""These libraries' own thread pools would spin against ggml's."""
_PRIVATE = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_DEFAULTS = {"GOMP_SPINCOUNT": "3000"}
"""OpenMP's own, 100 times this, slows a model fifty-fold when another program takes a core."""


async def spawn(
    module: str,
    *arguments: object,
    libraries: str | None = None,
    stdin: int = asyncio.subprocess.DEVNULL,
    **options: Any,
) -> asyncio.subprocess.Process:
    """`libraries` is a folder with a build of llama.cpp to use instead of the binding's own."""
    variant = dict.fromkeys(("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"), libraries) if libraries else {}
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *map(str, arguments)),
        env=_DEFAULTS | _PRIVATE | os.environ | _ENVIRONMENT | variant,
        start_new_session=True,  # Ctrl-C is for the front, which lets requests finish first.
        stdin=stdin,
        **options,
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def list_devices(libraries: str | None = None) -> list[Device]:
    pipe = asyncio.subprocess.PIPE
    child = await spawn("corral.worker.devices", libraries=libraries, stdout=pipe)
    output, _ = await child.communicate()
    if status := await child.wait():
        raise ModelError(f"The process that lists the devices {describe_exit(status)}.")
    return msgspec.json.decode(output, type=list[Device])


class DeviceList:
    """For when there is no worker to ask. It takes a process, and the console asks every second."""

    def __init__(self) -> None:
        self._listing: asyncio.Task[list[Device]] | None = None
        self._stale_at = 0.0

    async def recent(self) -> list[Device]:
        if not self._listing or (self._listing.done() and time.monotonic() > self._stale_at):
            self._listing = asyncio.create_task(list_devices())
            self._stale_at = time.monotonic() + _DEVICES_KEPT_SECONDS
        return await asyncio.shield(self._listing)


class Fetcher:
    """Finds a source's files. A child downloads and imports what is missing."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._fetching = asyncio.Lock()  # One at a time, so that progress bars do not collide.

    def found(self, source: str) -> Path | None:
        return locate(_parsed(source), self._home)

    def found_adapter(self, source: str, base: Path) -> Path | None:
        return locate_adapter(_parsed(source), base, self._home)

    async def model(self, source: str) -> Path:
        return self.found(source) or Path(await self._ask(source))

    async def adapter(self, source: str, base: Path) -> Path:
        found = self.found_adapter(source, base)
        return found or Path(await self._ask(source, "--adapter-for", base))

    def projector(self, source: str) -> Path | None:
        return locate_projector(_parsed(source), self._home)

    async def remove(self, entry: Path) -> int:
        """Returns the bytes that were freed."""
        return int(await self._ask(str(entry), "--remove"))

    async def _ask(self, source: str, *options: object) -> str:
        async with self._fetching:
            pipe = asyncio.subprocess.PIPE
            arguments = (source, self._home, "--until-stdin-closes", *options)
            child = await spawn("corral.store", *arguments, stdin=pipe, stdout=pipe)
            assert child.stdin
            assert child.stdout
            try:
                output = await child.stdout.read()
                await child.wait()
            finally:
                child.stdin.close()  # As happens by itself if this process is killed.
                with suppress(TimeoutError):  # For it to clear up after itself.
                    await asyncio.wait_for(child.wait(), _CLEARING_SECONDS)
        answer = os.fsdecode(output).strip()
        if status := await child.wait():
            raise ModelError(answer or f"The import of {source} {describe_exit(status)}.")
        return answer


def _parsed(source: str) -> Source:
    return parse_source(source, Path.cwd())
