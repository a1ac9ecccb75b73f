"""Choosing the model to evict when another does not fit in memory or under `max_loaded`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from corral import system
from corral.config.model import ModelSettings
from corral.errors import Unavailable
from corral.pool import children
from corral.pool.leases import Leases
from corral.pool.worker import WorkerProcess
from corral.protocol import Device, Summary
from corral.protocol.gpus import free_beside, free_on, matching_gpus

if TYPE_CHECKING:
    from corral.pool.instance import Instance


_GPU_WORKING_BYTES = 2**30
"""A worker's driver and the margin that it leaves take about this much of a GPU."""


class Needs(NamedTuple):
    """The bytes that a model needs of this machine, at the least and with a useful context."""

    least: int
    useful: int

    @classmethod
    def of(cls, settings: ModelSettings, summary: Summary) -> Self:
        if settings.rpc and not settings.cpu_only:
            return cls(0, 0)  # Only its worker can ask the RPC servers what they have free.
        copies, least = settings.replicas or 1, summary.least_memory
        return cls(copies * least, copies * max(least, summary.useful_memory))


class Free(NamedTuple):
    """The bytes that are free for a model."""

    on_host: int
    on_gpus: int | None = None
    """This is None if the model has no GPU, or if its GPUs' memory would change nothing."""
    has_own_memory: bool = False
    """Whether that memory adds to the host's, as an integrated GPU's does not."""

    @property
    def total(self) -> int:
        return self.on_host + (self.on_gpus or 0) * self.has_own_memory


def promised_memory(residents: list["Instance"]) -> int:
    """The bytes that look free, but that these models have mapped or may still grow into."""
    workers = (worker for each in residents for worker in each.workers)
    return sum(max(_full_size(worker) - worker.private_memory, 0) for worker in workers)


def held_on_igpu(residents: list["Instance"]) -> int:
    return sum(worker.facts.memory.igpu for each in residents for worker in each.workers)


def free_on_host(residents: list["Instance"]) -> int:
    return max(system.free_memory() - promised_memory(residents), 0)


def _full_size(worker: WorkerProcess) -> int:
    return worker.facts.memory.host + worker.facts.memory.state_store


def _freed_by(resident: "Instance", *, with_gpus: bool) -> int:
    return sum(
        max(_full_size(worker), worker.private_memory) + with_gpus * worker.facts.memory.gpus
        for worker in resident.workers
    )


async def measure_free(instance: "Instance", needs: Needs, residents: list["Instance"]) -> Free:
    on_host, settings = free_on_host(residents), instance.settings
    # Listing the GPUs starts a process, so it is skipped where their memory would change nothing.
    if settings.cpu_only or not (needs.useful > on_host or _idle_on_gpu(residents)):
        return Free(on_host)
    return free_with_gpus(instance, await children.list_devices(settings.lib_variant), residents)


def free_with_gpus(
    instance: "Instance", devices: Sequence[Device], residents: list["Instance"]
) -> Free:
    on_host = free_on_host(residents)
    if not (gpus := matching_gpus(instance.settings.devices, devices)):
        return Free(on_host)
    on_igpu = held_on_igpu(residents)
    on_gpus = sum(free_on(gpu, on_igpu) for gpu in gpus)
    has_own_memory = all(gpu.kind == "gpu" for gpu in gpus)
    return Free(free_beside(gpus, on_host, on_igpu), on_gpus, has_own_memory)


def choose_victim(
    instance: "Instance", needs: Needs, residents: list["Instance"], measured: Free
) -> "Instance | None":
    """The next resident to evict, or None if there is room. Raises if evicting all is in vain."""
    max_loaded = instance.context.settings.max_loaded
    evictable = [each for each in residents if not each.leases.pinned]
    evictable.sort(key=lambda each: _eviction_order(each.leases, instance.leases.callers))
    free, on_gpus = measured.total, measured.on_gpus
    freeable = sum(_freed_by(each, with_gpus=measured.has_own_memory) for each in evictable)
    if needs.least > free + freeable:
        raise _too_large(instance.name, needs.least, free, freeable)
    if needs.least > free or (max_loaded and len(residents) >= max_loaded):
        if not evictable:
            raise Unavailable(
                f"Model '{instance.name}' cannot be loaded: max_loaded is {max_loaded}, and every "
                "model that is loaded is pinned. Unload one, or raise max_loaded.",
                code="no_room",
            )
        return evictable[0]
    # The model fits, but an idle one gives up its GPU, since layers on the CPU are far slower.
    is_cramped = on_gpus is not None and needs.useful + _GPU_WORKING_BYTES > on_gpus
    if is_cramped and (victim := _idle_on_gpu(evictable)):
        return victim
    # An idle model also gives way to a useful context, which no busy one is drained for.
    idle = (each for each in evictable if not each.leases.busy)
    return next(idle, None) if needs.useful > free else None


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
