"""Admitting loads one at a time, each after the evictions that it needs."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from itertools import count

from corral.errors import Unavailable
from corral.pool.eviction import LoadRequest, Resident, choose_victim, free_on_host
from corral.pool.leases import Leases, Notifier

EVICTION_TIMEOUT_SECONDS = 120
"""How long a load waits for a busy model to finish the requests that it has."""
_SMALL_SHARE_OF_FREE_MEMORY = 0.05
"""A model that needs less than this, and does not size itself, skips the queue."""


class Abandoned(Exception):
    """Every request for a model left before its load was admitted."""


class _Drain:
    """Keeps new requests from one busy model at a time, so that a load can evict it."""

    def __init__(self, load: LoadRequest, notifier: Notifier) -> None:
        self.timed_out = False
        self._load = load
        self._notifier = notifier
        self._victim: Leases | None = None
        self._draining = ExitStack()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        is_needed = self._load.usage.callers and self._victim and self._victim.busy
        return self.timed_out or not is_needed

    def move_to(self, victim: Leases) -> None:
        if not self._timer:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(EVICTION_TIMEOUT_SECONDS, self._time_out)
        if victim is not self._victim:
            self._draining.close()
            self._draining.enter_context(victim.draining(self._load.usage.callers))
            self._victim = victim

    def close(self) -> None:
        self._draining.close()
        if self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        self._notifier.notify()


class LoadQueue:
    """One model loads at a time, since each may size itself by the memory that is free."""

    def __init__(
        self,
        max_loaded: int | None,
        residents: Callable[[], Sequence[Resident]],
        notifier: Notifier,
    ) -> None:
        self._max_loaded = max_loaded
        self._residents = residents
        self._notifier = notifier
        self._locked = False
        self._waiting: dict[LoadRequest, Callable[[], bool]] = {}
        """Each load that waits for the lock, and a test of whether it could get further with it."""
        self._load_numbers = count(1)
        self._last_load_by_caller: dict[str, int] = {}

    @asynccontextmanager
    async def admit(self, load: LoadRequest) -> AsyncIterator[None]:
        """Enter the block once the model fits. No other load is admitted until it ends."""
        if self._may_skip_queue(load):
            yield
            return
        with closing(_Drain(load, self._notifier)) as drain:
            obstacles: dict[Resident, bool] | None = None

            def may_get_further() -> bool:
                return drain.is_over or obstacles != self._pinned_or_busy()

            while True:
                # The lock is released while a busy victim drains, so that others load meanwhile.
                async with self._lock(load, may_get_further):
                    obstacles = self._pinned_or_busy()
                    if not (victim := await self._evict_idle(load)):
                        drain.close()
                        number = next(self._load_numbers)
                        self._last_load_by_caller |= dict.fromkeys(load.usage.callers, number)
                        yield
                        return
                if drain.timed_out:
                    raise Unavailable(
                        f"Model '{load.name}' needs the place of '{victim.name}', which was still "
                        f"busy after {EVICTION_TIMEOUT_SECONDS} s.",
                        code="no_room",
                    )
                drain.move_to(victim.usage)

    def _may_skip_queue(self, load: LoadRequest) -> bool:
        if load.sizes_itself or self._max_loaded:
            return False
        return load.needed_bytes < _SMALL_SHARE_OF_FREE_MEMORY * free_on_host(self._residents())

    async def _evict_idle(self, load: LoadRequest) -> Resident | None:
        """Evict idle models until `load` fits. Returns the busy one that must go too, if any."""
        if not load.usage.callers:
            raise Abandoned
        while True:
            victim = await choose_victim(load, self._residents(), self._max_loaded)
            if not victim or victim.usage.busy:
                return victim
            await victim.unload_if_idle()

    def _pinned_or_busy(self) -> dict[Resident, bool]:
        """Each resident that cannot be evicted at once, and whether that is for being pinned."""
        residents = self._residents()
        return {m: m.usage.pinned for m in residents if m.usage.pinned or m.usage.busy}

    @asynccontextmanager
    async def _lock(self, load: LoadRequest, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
        self._waiting[load] = is_ready
        try:
            await self._notifier.wait_until(lambda: not self._locked and self._next() is load)
        finally:
            del self._waiting[load]
            self._notifier.notify()
        self._locked = True
        try:
            yield
        finally:
            self._locked = False
            self._notifier.notify()

    def _next(self) -> LoadRequest | None:
        """Callers take turns: the one whose last load is longest ago goes first."""

        def last_load(load: LoadRequest) -> int:
            numbers = (self._last_load_by_caller.get(each, 0) for each in load.usage.callers)
            return min(numbers, default=0)

        ready = (load for load, is_ready in self._waiting.items() if is_ready())
        return min(ready, key=last_load, default=None)
