"""Starting the child processes that do what the front must not: native code and heavy imports."""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

from corral.errors import ModelError
from corral.store.sources import Source

_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
"""These libraries' own thread pools would spin against ggml's."""


async def spawn(module: str, *arguments: object, **options: Any) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *map(str, arguments)),
        env=os.environ | _ENVIRONMENT,
        stdin=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the front, which lets requests finish first.
        **options,
    )


def describe_exit(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


async def fetch(source: Source, home: Path) -> Path:
    """Download and import `source` as needed. The child draws its own progress bars."""
    child = await spawn("corral.store", source, home, stdout=asyncio.subprocess.PIPE)
    try:
        output, _ = await child.communicate()
    finally:
        if child.returncode is None:
            child.terminate()
    answer = os.fsdecode(output).strip()
    if status := await child.wait():
        raise ModelError(answer or f"The import of {source} {describe_exit(status)}.")
    return Path(answer)
