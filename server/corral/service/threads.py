"""Long work in Python, done beside the event loop so that streams and `/health` go on."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar, TypeVarTuple

from corral.service.context import VISIT

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

LARGE_BYTES = 2**17
"""Work on less of a request than this is quicker done than handed over."""

_REST = 3
"""While other keys are active, a key pauses for this many times as long as its work took."""


class FairThreads:
    """Threads at which the keys take turns, each with one piece of work at a time.

    Work on a thread still takes the interpreter from the event loop, and a core from the models.
    So a key that has rivals gets only a part of the time, even if a thread is free.
    """

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, name)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, work: Callable[[], T]) -> T:
        visit, loop, seconds = VISIT.get(), asyncio.get_running_loop(), 0.0
        turn = self._turns[visit.caller]

        def timed() -> T:
            nonlocal seconds
            began = time.thread_time()
            VISIT.set(visit)
            try:
                return work()
            finally:
                seconds = time.thread_time() - began

        def end_turn() -> None:
            if visit.memory.has_rivals:
                loop.call_later(_REST * seconds, turn.release)
            else:
                turn.release()

        await turn.acquire()
        # The turn ends with the work, which goes on even if its client leaves.
        future = self._threads.submit(timed)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(end_turn))
        return await asyncio.wrap_future(future)


_THREADS = FairThreads(4, "aside")
"""Several, so that one key's short work runs beside another's long work and not after it."""


async def run_in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    return await _THREADS.run(partial(work, *arguments))


async def aside_if_large(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """For work whose time grows with the request or its reply."""
    visit = VISIT.get()
    large = visit.body_bytes + visit.memory.reply_bytes // 8 > LARGE_BYTES
    return await run_in_thread(work, *arguments) if large else work(*arguments)
