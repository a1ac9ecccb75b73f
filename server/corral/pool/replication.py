"""Deciding how many replicas a model gets, and taking automatic ones back for another model."""

import asyncio
from typing import TYPE_CHECKING

from corral.install.gpus import find_gpus
from corral.modelinfo import whisper
from corral.modelinfo.model_file import is_piper
from corral.pool import layout
from corral.pool.background import check_may_evict
from corral.pool.children import list_devices
from corral.pool.layout import Share
from corral.protocol import Device, Summary
from corral.protocol.gpus import matching_gpus

if TYPE_CHECKING:
    from corral.pool.instance import Instance


async def choose_shares(instance: "Instance", summary: Summary) -> list[Share]:
    """One share of the machine for each replica."""
    settings = instance.settings
    if settings.replicas and settings.replicas > 1:
        return layout.divide(settings, settings.replicas, await _local_gpus(instance))
    if not layout.is_automatic(settings) or _others_need_gpus(instance):
        return [Share()]
    # Asking the drivers first saves a machine with one GPU or none from starting a process.
    if len(await asyncio.to_thread(find_gpus)) < 2:
        return [Share()]
    return layout.copies_that_fit(await _local_gpus(instance), await _whole_copy(instance, summary))


async def claim_gpus(instance: "Instance", summary: Summary) -> None:
    """Have other models give up their automatic replicas, until this one fits on the GPUs."""
    for other in instance.context.residents():
        while other.replicas.has_spare and (gpus := await _local_gpus(instance)):
            needed = await _whole_copy(instance, summary) * (instance.settings.replicas or 1)
            if layout.holds(sum(gpu.free_memory for gpu in gpus), needed) or _is_in_vain(instance):
                break
            check_may_evict(instance, other)
            if not await other.replicas.give_up_one({gpu.name for gpu in gpus}):
                break


def _is_in_vain(instance: "Instance") -> bool:
    """Whether the model will not load, however much room is made on the GPUs."""
    max_loaded, residents = instance.context.settings.max_loaded, instance.context.residents()
    pinned = sum(each.leases.pinned for each in residents)
    return not instance.leases.callers or bool(max_loaded and pinned >= max_loaded)


def _others_need_gpus(instance: "Instance") -> bool:
    """A table that loads alike is no other model, since it shares this one's workers."""
    tables, loading = instance.context.settings.models.values(), instance.settings.loading
    if any(not each.cpu_only and each.loading != loading for each in tables):
        return True
    return any(each.on_gpu for each in instance.context.residents() if each is not instance)


async def _local_gpus(instance: "Instance") -> list[Device]:
    settings = instance.settings
    if settings.cpu_only or settings.rpc or is_piper(instance.fetched_files().path):
        return []
    if (await instance.summary()).architecture == whisper.ARCHITECTURE:
        return []
    return matching_gpus(settings.devices, await list_devices(settings.lib_variant))


async def _whole_copy(instance: "Instance", summary: Summary) -> int:
    """The bytes of one copy with its full context, which no number of copies should shorten."""
    ctx_size = instance.settings.ctx_size or summary.trained_ctx_size
    full = instance.settings.model_copy(update={"ctx_size": ctx_size})
    return (await asyncio.to_thread(instance.fetched_files().summary, full)).least_memory
