"""Choosing the model to evict when another does not fit in memory or under `max_loaded`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from corral import system
from corral.errors import Unavailable
from corral.pool.children import free_on_gpus
from corral.pool.leases import Leases


class Resident(Protocol):
    """A model that has a worker."""

    name: str
    usage: Leases

    @property
    def memory(self) -> int:
        """The bytes that evicting it would free."""

    @property
    def mapped_memory(self) -> int:
        """The bytes of weights that are mapped from its files, which the kernel reports as free."""

    @property
    def on_gpu(self) -> bool: ...

    async def unload_if_idle(self) -> None: ...


@dataclass(frozen=True, eq=False)
class LoadRequest:
    name: str
    usage: Leases
    needed_bytes: int
    lib_variant: str | None
    sizes_itself: bool
    """Whether the worker chooses its KV memory by what is free, as that of a generator does."""


def free_on_host(residents: Sequence[Resident]) -> int:
    return max(system.free_memory() - sum(each.mapped_memory for each in residents), 0)


async def choose_victim(
    load: LoadRequest, residents: Sequence[Resident], max_loaded: int | None
) -> Resident | None:
    """The next model to evict, or None if `load` fits. Raises if no eviction would be enough."""
    needed, callers = load.needed_bytes, load.usage.callers
    evictable = [each for each in residents if not each.usage.pinned]
    evictable.sort(key=lambda each: _eviction_order(each.usage, callers))
    idle_on_gpu = [each for each in evictable if each.on_gpu and not each.usage.busy]

    on_host = free_on_host(residents)
    # Asking the GPUs takes a process, so it is left out where the answer would change nothing.
    on_gpus = await free_on_gpus(load.lib_variant) if needed > on_host or idle_on_gpu else 0
    free, freeable = on_host + on_gpus, sum(each.memory for each in evictable)
    if needed > free + freeable:
        raise _too_large(load.name, needed, free, freeable)
    if needed > free or (max_loaded and len(residents) >= max_loaded):
        if not evictable:
            raise Unavailable(
                f"Model '{load.name}' cannot be loaded: max_loaded is {max_loaded}, and every "
                "model that is loaded is pinned. Unload one, or raise max_loaded.",
                code="no_room",
            )
        return evictable[0]
    # Layers that do not fit on a GPU would run on the CPU, many times slower.
    return idle_on_gpu[0] if idle_on_gpu and needed > on_gpus else None


def _eviction_order(usage: Leases, callers: frozenset[str]) -> tuple[bool, bool, float]:
    """Idle models go first, least recently used first. `callers` are waiting for the new model."""
    if usage.busy:
        # A request that has run for long may never finish, so models with young ones drain first.
        return True, not usage.is_draining, usage.oldest_lease_age
    # A caller that goes through many models evicts its own before it evicts another's.
    return False, usage.last_caller not in callers, usage.last_used


def _too_large(name: str, needed: int, free: int, freeable: int) -> Unavailable:
    more = f", and unloading other models would free {freeable / 2**30:.2f} GiB" if freeable else ""
    return Unavailable(
        f"Model '{name}' needs {needed / 2**30:.2f} GiB of memory, but {free / 2**30:.2f} GiB is "
        f"free{more}. Use a smaller weight type, or lower kv_size, ctx_size or parallel.",
        code="insufficient_memory",
    )
