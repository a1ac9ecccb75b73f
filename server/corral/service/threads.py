"""Long work in Python, done beside the event loop so that streams and `/health` go on."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from corral.service.memory import Account

T = TypeVar("T")

LARGE_BYTES = 2**17
"""Work on fewer bytes than this takes less time than handing it to a thread."""

_PAUSE_PER_WORK = 3
"""While other keys are active, a key pauses for this many times as long as its work took."""


class FairThreads:
    """Threads on which each key runs one piece of work at a time.

    Work on a thread still takes the interpreter from the event loop, and a core from the models.
    So while other keys are active, a key gets only a part of the time, even if a thread is free.
    """

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, name)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self, account: Account, work: Callable[[], T]) -> T:
        lock, loop, seconds = self._locks[account.caller], asyncio.get_running_loop(), 0.0

        def timed() -> T:
            nonlocal seconds
            began = time.thread_time()
            try:
                return work()
            finally:
                seconds = time.thread_time() - began

        def release() -> None:
            if account.others_are_active:
                loop.call_later(_PAUSE_PER_WORK * seconds, lock.release)
            else:
                lock.release()

        await lock.acquire()
        # The work goes on even if its client leaves, so only its end releases the lock.
        future = self._threads.submit(timed)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(release))
        return await asyncio.wrap_future(future)
