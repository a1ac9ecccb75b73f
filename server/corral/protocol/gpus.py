"""Which GPUs the `devices` setting means. The front and a worker must agree on that."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from corral.protocol.reports import Device


def matching_gpus(patterns: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    gpus = [device for device in devices if device.kind in ("gpu", "igpu")]
    if patterns:
        named = {gpu.name: gpu for pattern in patterns for gpu in gpus if is_named(gpu, pattern)}
        return list(named.values())
    # Like llama.cpp, this puts remote GPUs first, and integrated ones only for want of others.
    remote = [gpu for gpu in gpus if gpu.backend == "RPC"]
    local = [gpu for gpu in gpus if gpu not in remote]
    return remote + ([gpu for gpu in local if gpu.kind == "gpu"] or local)


def is_named(device: Device, pattern: str) -> bool:
    return fnmatchcase(device.name.lower(), pattern.lower())


def free_on(gpu: Device, on_igpu: int) -> int:
    """`on_igpu` is what other workers hold of an integrated GPU, which Metal does not report."""
    return (
        gpu.free_memory if gpu.kind == "gpu" else min(gpu.free_memory, gpu.total_memory - on_igpu)
    )


def free_beside(gpus: Sequence[Device], on_host: int, on_igpu: int) -> int:
    """The host's free memory for a model on `gpus`, where the system calls `on_host` bytes free.

    macOS compresses and swaps other programs' memory until Metal reaches its limit, so that much
    can be had however little is free.
    """
    apples = (gpu for gpu in gpus if gpu.backend == "MTL" and gpu.kind == "igpu")
    return max([on_host, *(free_on(gpu, on_igpu) for gpu in apples)])
