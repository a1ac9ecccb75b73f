"""Choosing the model to evict when another does not fit in memory or under `max_loaded`."""

from typing import TYPE_CHECKING

from corral import system
from corral.errors import Unavailable
from corral.pool.children import free_on_gpus
from corral.pool.leases import Leases

if TYPE_CHECKING:
    from corral.pool.instance import Instance


def free_on_host(residents: list["Instance"]) -> int:
    return max(system.free_memory() - sum(each.mapped_memory for each in residents), 0)


async def measure_free(
    instance: "Instance", needed: int, residents: list["Instance"]
) -> tuple[int, list[int]]:
    """The free bytes on the host, and on each GPU."""
    on_host = free_on_host(residents)
    # Listing the GPUs starts a process, so it is skipped where their memory would change nothing.
    gpus_matter = needed > on_host or _idle_on_gpu(residents)
    return on_host, await free_on_gpus(instance.settings) if gpus_matter else []


def choose_victim(
    instance: "Instance", needed: int, residents: list["Instance"], on_host: int, on_gpus: list[int]
) -> "Instance | None":
    """The next resident to evict, or None if there is room. Raises if evicting all is in vain."""
    max_loaded = instance.context.settings.max_loaded
    evictable = [each for each in residents if not each.leases.pinned]
    evictable.sort(key=lambda each: _eviction_order(each.leases, instance.leases.callers))
    free, freeable = on_host + sum(on_gpus), sum(each.memory for each in evictable)
    if needed > free + freeable:
        raise _too_large(instance.name, needed, free, freeable)
    if needed > free or (max_loaded and len(residents) >= max_loaded):
        if not evictable:
            raise Unavailable(
                f"Model '{instance.name}' cannot be loaded: max_loaded is {max_loaded}, and every "
                "model that is loaded is pinned. Unload one, or raise max_loaded.",
                code="no_room",
            )
        return evictable[0]
    # The model fits, but an idle one gives up its GPU, since layers on the CPU are far slower.
    return _idle_on_gpu(evictable) if on_gpus and needed > sum(on_gpus) else None


def _idle_on_gpu(residents: list["Instance"]) -> "Instance | None":
    idle = (each for each in residents if not (each.leases.busy or each.leases.pinned))
    return next((each for each in idle if each.on_gpu), None)


def _eviction_order(leases: Leases, callers: frozenset[str]) -> tuple[bool, bool, float]:
    """Idle models go first, least recently used first. `callers` are waiting for the new model."""
    if leases.busy:
        # A drain that has begun goes on. A request that has run for long may never finish, so
        # among the other busy models, the one with the youngest requests drains first.
        return True, not leases.is_draining, leases.oldest_lease_age
    # A caller that goes through many models evicts its own before it evicts another's.
    return False, leases.last_caller not in callers, leases.last_used


def _too_large(name: str, needed: int, free: int, freeable: int) -> Unavailable:
    more = f", and unloading other models would free {freeable / 2**30:.2f} GiB" if freeable else ""
    return Unavailable(
        f"Model '{name}' needs {needed / 2**30:.2f} GiB of memory, but {free / 2**30:.2f} GiB is "
        f"free{more}. Use a smaller weight type, or lower kv_size, ctx_size or parallel.",
        code="insufficient_memory",
    )
