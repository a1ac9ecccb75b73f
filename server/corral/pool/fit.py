"""Telling whether a model would fit now, by the rules that would admit its load."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from corral.errors import Unavailable
from corral.pool.eviction import Needs, choose_victim, free_with_gpus
from corral.pool.instance import Instance
from corral.protocol import Device

Verdict: TypeAlias = Literal["fits", "evicts", "too_large", "no_room"]
"""`evicts` needs another model to leave. With `no_room`, `max_loaded` models are all pinned."""


class Fit(NamedTuple):
    """Sizes are in bytes."""

    verdict: Verdict
    least_memory: int
    useful_memory: int
    """What it needs for a useful context."""
    free_memory: int
    free_gpu_memory: int | None
    """It is None if the model has no GPU to use."""


def fit_of(instance: Instance, needs: Needs, devices: Sequence[Device]) -> Fit:
    residents = instance.context.residents()
    # An RPC server belongs to the one worker that is connected to it.
    local = [device for device in devices if device.backend != "RPC"]
    free = free_with_gpus(instance, [] if instance.settings.cpu_only else local, residents)
    verdict: Verdict
    try:
        verdict = "evicts" if choose_victim(instance, needs, residents, free) else "fits"
    except Unavailable as refusal:
        verdict = "no_room" if refusal.code == "no_room" else "too_large"
    return Fit(verdict, *needs, free.total, free.on_gpus)
