"""Making room for a model: who leaves, and who is refused."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Protocol

from corral import machine
from corral.errors import Unavailable
from corral.pool.children import list_devices
from corral.pool.usage import Usage

PATIENCE_SECONDS = 120
"""How long a model waits for a busy one to finish the requests that it has."""
_TRIFLE = 0.05
"""A model that needs less than this share of the free memory waits for no other."""


class Resident(Protocol):
    """A model that has a worker."""

    name: str
    usage: Usage

    @property
    def memory(self) -> int:
        """The bytes that its leaving would free."""

    @property
    def unseen_memory(self) -> int:
        """Those of them that the kernel calls free: its mapped weights."""

    @property
    def on_gpu(self) -> bool: ...

    async def make_way(self, patience: float) -> bool: ...


class Room:
    def __init__(self, max_loaded: int | None, residents: Callable[[], Iterable[Resident]]) -> None:
        self._max_loaded = max_loaded
        self._residents = residents
        self._loading = asyncio.Lock()

    @asynccontextmanager
    async def for_model(
        self, name: str, needed: int, libraries: str | None, *, sizes_itself: bool
    ) -> AsyncIterator[None]:
        """One model loads at a time, since each may size itself by the memory that is free."""
        if not (sizes_itself or self._max_loaded) and needed < _TRIFLE * self._free_on_host():
            yield
            return
        async with self._loading:
            while leaver := await self._next_to_leave(name, needed, libraries):
                if not await leaver.make_way(PATIENCE_SECONDS):
                    raise Unavailable(
                        f"Model '{name}' needs the place of '{leaver.name}', which was still busy "
                        f"after {PATIENCE_SECONDS} s.",
                        code="no_room",
                    )
            yield

    def _free_on_host(self) -> int:
        return max(machine.free_memory() - sum(each.unseen_memory for each in self._residents()), 0)

    async def _next_to_leave(
        self, name: str, needed: int, libraries: str | None
    ) -> Resident | None:
        residents = list(self._residents())
        movable = [each for each in residents if not each.usage.pinned]
        movable.sort(key=lambda each: (each.usage.busy, each.usage.last_used))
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


async def free_on_gpus(libraries: str | None) -> int:
    """An integrated GPU has only the host's memory, which is counted already."""
    return sum(each.free_memory for each in await list_devices(libraries) if each.kind == "gpu")


def _too_large(name: str, needed: int, free: int, freeable: int) -> Unavailable:
    more = f", and unloading other models would free {freeable / 2**30:.2f} GiB" if freeable else ""
    return Unavailable(
        f"Model '{name}' needs {needed / 2**30:.2f} GiB of memory, but {free / 2**30:.2f} GiB is "
        f"free{more}. Use a smaller weight type, or lower kv_size, ctx_size or parallel.",
        code="insufficient_memory",
    )
