"""Making room for a model: who leaves, and who is refused."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, closing
from itertools import count
from typing import NamedTuple, Protocol

from corral import system as machine
from corral.errors import Unavailable
from corral.pool.children import list_devices
from corral.pool.leases import Changes, Leases

PATIENCE_SECONDS = 120
"""How long a model waits for a busy one to finish the requests that it has."""
_TRIFLE = 0.05
"""A model that needs less than this share of the free memory waits for no other."""


class Resident(Protocol):
    """A model that has a worker."""

    name: str
    usage: Leases

    @property
    def memory(self) -> int:
        """The bytes that its leaving would free."""

    @property
    def unseen_memory(self) -> int:
        """Those of them that the kernel calls free: its mapped weights."""

    @property
    def on_gpu(self) -> bool: ...

    async def leave_if_idle(self) -> None: ...


class Newcomer(NamedTuple):
    """A model that is to be loaded."""

    name: str
    usage: Leases
    needed: int
    """In bytes."""
    libraries: str | None
    sizes_itself: bool


class Abandoned(Exception):
    """Every request for a newcomer left before there was room for it."""


class _LoadQueue:
    """One model loads at a time, and the caller whose last load is longest ago goes first."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._waiting: dict[Leases, Callable[[], bool]] = {}
        self._taken = False
        self._loads = count(1)
        self._last_load: dict[str, int] = {}

    @asynccontextmanager
    async def turn(self, usage: Leases, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
        self._waiting[usage] = is_ready
        try:
            await self._changes.until(lambda: not self._taken and self._next() is usage)
        finally:
            del self._waiting[usage]
            self._changes.notify()
        self._taken = True
        try:
            yield
        finally:
            self._taken = False
            self._changes.notify()

    def count_load(self, callers: Iterable[str]) -> None:
        self._last_load |= dict.fromkeys(callers, next(self._loads))

    def _next(self) -> Leases | None:
        def last_load(usage: Leases) -> int:
            return min((self._last_load.get(caller, 0) for caller in usage.callers), default=0)

        ready = (usage for usage, is_ready in self._waiting.items() if is_ready())
        return min(ready, key=last_load, default=None)


class _Drain:
    """Keeps new requests from one busy model at a time, on behalf of a newcomer."""

    def __init__(self, newcomer: Leases, changes: Changes) -> None:
        self.timed_out = False
        self._newcomer = newcomer
        self._changes = changes
        self._busy: Leases | None = None
        self._draining = ExitStack()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        return self.timed_out or not (self._newcomer.callers and self._busy and self._busy.busy)

    def move_to(self, busy: Leases) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(PATIENCE_SECONDS, self._time_out)
        if busy is not self._busy:
            self._draining.close()
            self._draining.enter_context(busy.draining(self._newcomer.callers))
            self._busy = busy

    def close(self) -> None:
        self._draining.close()
        if self._timer:
            self._timer.cancel()

    def _time_out(self) -> None:
        self.timed_out = True
        self._changes.notify()


class Room:
    def __init__(self, max_loaded: int | None, residents: Callable[[], Iterable[Resident]]) -> None:
        self.changes = Changes()
        self._max_loaded = max_loaded
        self._residents = residents
        self._queue = _LoadQueue(self.changes)

    @asynccontextmanager
    async def for_model(self, newcomer: Newcomer) -> AsyncIterator[None]:
        """One model loads at a time, since each may size itself by the memory that is free."""
        needs_turn = newcomer.sizes_itself or self._max_loaded
        if not needs_turn and newcomer.needed < _TRIFLE * self._free_on_host():
            yield
            return
        with closing(_Drain(newcomer.usage, self.changes)) as drain:
            occupied: dict[Resident, bool] | None = None

            def is_ready() -> bool:
                return drain.is_over or occupied != self._occupied_places()

            while True:
                # The turn is given up while a busy model drains, so that others load meanwhile.
                async with self._queue.turn(newcomer.usage, is_ready):
                    occupied = self._occupied_places()
                    if not (busy := await self._evict_idle(newcomer)):
                        drain.close()
                        self._queue.count_load(newcomer.usage.callers)
                        yield
                        return
                if drain.timed_out:
                    raise _still_busy(newcomer, busy)
                drain.move_to(busy.usage)

    async def _evict_idle(self, newcomer: Newcomer) -> Resident | None:
        """Returns the busy model that must leave as well, if there is still no room."""
        if not newcomer.usage.callers:
            raise Abandoned
        while (leaver := await self._next_to_leave(newcomer)) and not leaver.usage.busy:
            await leaver.leave_if_idle()
        return leaver

    def _occupied_places(self) -> dict[Resident, bool]:
        """Each resident that is pinned or busy, and whether it is pinned."""
        usages = {each: each.usage for each in self._residents()}
        return {each: usage.pinned for each, usage in usages.items() if usage.pinned or usage.busy}

    def _free_on_host(self) -> int:
        return max(machine.free_memory() - sum(each.unseen_memory for each in self._residents()), 0)

    async def _next_to_leave(self, newcomer: Newcomer) -> Resident | None:
        name, usage, needed, libraries, _ = newcomer
        residents, callers = list(self._residents()), usage.callers
        movable = [each for each in residents if not each.usage.pinned]
        movable.sort(key=lambda each: _order_of_leaving(each.usage, callers))
        idle_on_gpu = [each for each in movable if each.on_gpu and not each.usage.busy]

        on_host = self._free_on_host()
        # Asking takes a process, so it is left out where the answer would change nothing.
        on_gpus = await free_on_gpus(libraries) if needed > on_host or idle_on_gpu else 0
        free, freeable = on_host + on_gpus, sum(each.memory for each in movable)
        if needed > free + freeable:
            raise _too_large(name, needed, free, freeable)
        if needed > free:
            return movable[0]
        if self._max_loaded and len(residents) >= self._max_loaded:
            if not movable:
                raise Unavailable(
                    f"Model '{name}' cannot be loaded: max_loaded is {self._max_loaded}, and every "
                    "model that is loaded is pinned. Unload one, or raise max_loaded.",
                    code="no_room",
                )
            return movable[0]
        # Layers that do not fit on a GPU would run on the CPU, many times slower.
        return idle_on_gpu[0] if idle_on_gpu and needed > on_gpus else None


def _order_of_leaving(usage: Leases, askers: frozenset[str]) -> tuple[bool, bool, float]:
    if usage.busy:
        # A model whose request has run for long may never finish, so the others are drained first.
        return True, not usage.is_draining, usage.oldest_request_age
    # A caller that goes through many models displaces its own before it displaces another's.
    return False, usage.last_caller not in askers, usage.last_used


async def free_on_gpus(libraries: str | None) -> int:
    """An integrated GPU has only the host's memory, which is counted already."""
    return sum(each.free_memory for each in await list_devices(libraries) if each.kind == "gpu")


def _still_busy(newcomer: Newcomer, busy: Resident) -> Unavailable:
    return Unavailable(
        f"Model '{newcomer.name}' needs the place of '{busy.name}', which was still busy after "
        f"{PATIENCE_SECONDS} s.",
        code="no_room",
    )


def _too_large(name: str, needed: int, free: int, freeable: int) -> Unavailable:
    more = f", and unloading other models would free {freeable / 2**30:.2f} GiB" if freeable else ""
    return Unavailable(
        f"Model '{name}' needs {needed / 2**30:.2f} GiB of memory, but {free / 2**30:.2f} GiB is "
        f"free{more}. Use a smaller weight type, or lower kv_size, ctx_size or parallel.",
        code="insufficient_memory",
    )
