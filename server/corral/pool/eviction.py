"""Choosing the model to evict when another does not fit in memory or under `max_loaded`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from corral import system
from corral.errors import Unavailable
from corral.pool.children import free_on_gpus
from corral.pool.leases import Leases

if TYPE_CHECKING:
    from corral.pool.instance import Instance


def free_on_host(residents: Sequence["Instance"]) -> int:
    return max(system.free_memory() - sum(each.mapped_memory for each in residents), 0)


async def choose_victim(
    model: "Instance", needed: int, residents: Sequence["Instance"], max_loaded: int | None
) -> "Instance | None":
    """The next resident to evict, or None if `model` fits. Raises if evicting all is too little."""
    evictable = [each for each in residents if not each.leases.pinned]
    evictable.sort(key=lambda each: _eviction_order(each.leases, model.leases.callers))
    idle_on_gpu = [each for each in evictable if each.on_gpu and not each.leases.busy]

    on_host = free_on_host(residents)
    # Listing the GPUs starts a process, so it is skipped where their memory would change nothing.
    gpus_matter = needed > on_host or idle_on_gpu
    on_gpus = await free_on_gpus(model.settings.lib_variant) if gpus_matter else 0
    free, freeable = on_host + on_gpus, sum(each.memory for each in evictable)
    if needed > free + freeable:
        raise _too_large(model.name, needed, free, freeable)
    if needed > free or (max_loaded and len(residents) >= max_loaded):
        if not evictable:
            raise Unavailable(
                f"Model '{model.name}' cannot be loaded: max_loaded is {max_loaded}, and every "
                "model that is loaded is pinned. Unload one, or raise max_loaded.",
                code="no_room",
            )
        return evictable[0]
    # The model fits, but an idle one gives up its GPU, since layers on the CPU are far slower.
    return idle_on_gpu[0] if idle_on_gpu and needed > on_gpus else None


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
