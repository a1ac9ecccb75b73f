"""Long work in Python, done beside the event loop so that streams and `/health` go on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

LARGE_BYTES = 2**17
"""Work on less of a request than this is quicker done than handed over."""

_THREAD = ThreadPoolExecutor(1, thread_name_prefix="aside")
"""More would get no more done, and each would take its turns from the loop."""


async def aside(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREAD, work, *arguments)
