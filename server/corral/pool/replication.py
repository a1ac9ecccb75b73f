"""Deciding how many replicas a model gets, and taking automatic ones back for another model."""

import asyncio
from typing import TYPE_CHECKING

from corral.config.model import ModelSettings
from corral.install.gpus import find_gpus
from corral.pool import layout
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
        return layout.divide(settings, settings.replicas, await _local_gpus(settings))
    if not layout.is_automatic(settings) or _others_need_gpus(instance):
        return [Share()]
    # Asking the drivers first saves a machine with one GPU or none from starting a process.
    if len(await asyncio.to_thread(find_gpus)) < 2:
        return [Share()]
    return layout.copies_that_fit(await _local_gpus(settings), await _whole_copy(instance, summary))


async def claim_gpus(instance: "Instance", summary: Summary) -> None:
    """Have other models give up their automatic replicas, until this one fits on the GPUs."""
    for other in instance.context.residents():
        while other.replicas.has_spare and (gpus := await _local_gpus(instance.settings)):
            needed = await _whole_copy(instance, summary) * (instance.settings.replicas or 1)
            fits = layout.holds(sum(gpu.free_memory for gpu in gpus), needed)
            if fits or not await other.replicas.give_up_one({gpu.name for gpu in gpus}):
                break


def _others_need_gpus(instance: "Instance") -> bool:
    models, residents = instance.context.settings.models, instance.context.residents()
    configured = any(not models[name].cpu_only for name in models if name != instance.name)
    return configured or any(each.on_gpu for each in residents if each is not instance)


async def _local_gpus(settings: ModelSettings) -> list[Device]:
    if settings.cpu_only or settings.rpc:
        return []
    return matching_gpus(settings.devices, await list_devices(settings.lib_variant))


async def _whole_copy(instance: "Instance", summary: Summary) -> int:
    """The bytes of one copy with its full context, which no number of copies should shorten."""
    ctx_size = instance.settings.ctx_size or summary.trained_ctx_size
    full = instance.settings.model_copy(update={"ctx_size": ctx_size})
    return (await asyncio.to_thread(instance.fetched_files().summary, full)).least_memory
