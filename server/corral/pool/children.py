"""Starting the child processes that do what the front must not: native code and heavy imports."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

from corral.errors import ModelError
from corral.store.catalog import locate, locate_adapter, locate_projector
from corral.store.sources import Source, parse_source

_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""These libraries' own thread pools would spin against ggml's."""
_DEFAULTS = {"GOMP_SPINCOUNT": "3000"}
"""OpenMP's own, 100 times this, slows a model fifty-fold when another program takes a core."""


async def spawn(
    module: str, *arguments: object, libraries: str | None = None, **options: Any
) -> asyncio.subprocess.Process:
    """`libraries` is a folder with a build of llama.cpp to use instead of the binding's own."""
    variant = dict.fromkeys(("LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"), libraries) if libraries else {}
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *map(str, arguments)),
        env=_DEFAULTS | os.environ | _ENVIRONMENT | variant,
        stdin=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the front, which lets requests finish first.
        **options,
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


class Fetcher:
    """Finds a source's files. A child downloads and imports what is missing."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._fetching = asyncio.Lock()  # One at a time, so that progress bars do not collide.

    async def model(self, source: str) -> Path:
        return locate(_parsed(source), self._home) or await self._fetch(source)

    async def adapter(self, source: str, base: Path) -> Path:
        found = locate_adapter(_parsed(source), base, self._home)
        return found or await self._fetch(source, "--adapter-for", base)

    def projector(self, source: str) -> Path | None:
        return locate_projector(_parsed(source), self._home)

    async def _fetch(self, source: str, *options: object) -> Path:
        async with self._fetching:
            pipe = asyncio.subprocess.PIPE
            child = await spawn("corral.store", source, self._home, *options, stdout=pipe)
            try:
                output, _ = await child.communicate()
            finally:
                if child.returncode is None:
                    child.terminate()
        answer = os.fsdecode(output).strip()
        if status := await child.wait():
            raise ModelError(answer or f"The import of {source} {describe_exit(status)}.")
        return Path(answer)


def _parsed(source: str) -> Source:
    return parse_source(source, Path.cwd())
