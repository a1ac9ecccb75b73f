"""Dividing the GPUs or the cores among a model's replicas."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, TypeVar

from corral import system
from corral.config.model import ModelSettings
from corral.errors import ModelError
from corral.protocol import Device, Load

T = TypeVar("T")

_WORKING_BYTES = 2**31
"""What a GPU must have free beside a whole copy, for compute buffers and more sequences."""
_PLACING_SETTINGS = {
    *("replicas", "rpc", "n_gpu_layers", "n_cpu_moe"),
    *("split_mode", "tensor_split", "main_gpu", "override_tensor"),
}


class Share(NamedTuple):
    """The part of the machine that one replica has. What is empty stays as the settings have it."""

    devices: Sequence[str] = ()
    cpu_mask: Sequence[int] = ()
    n_threads: int = 0
    rpc: Sequence[str] = ()

    def apply_to(self, spec: Load) -> None:
        spec.devices = list(self.devices or spec.devices)
        spec.rpc = list(self.rpc or spec.rpc)
        spec.cpu_mask = list(self.cpu_mask or spec.cpu_mask)
        spec.n_threads = spec.n_threads or self.n_threads or None


def is_automatic(settings: ModelSettings) -> bool:
    """Whether the settings leave it to corral how the model is put on the GPUs."""
    chosen = settings.model_dump(include=_PLACING_SETTINGS, exclude_defaults=True)
    return not (chosen or settings.cpu_only)


def divide(settings: ModelSettings, count: int, gpus: Sequence[Device]) -> list[Share]:
    if settings.rpc and not settings.cpu_only:
        # An RPC server has one client at a time, so no worker may connect to another's.
        groups = _divide_names(settings.rpc, count, "an RPC server")
        return [Share(devices=settings.devices or ["RPC*"], rpc=group) for group in groups]
    if gpus:
        return list(map(Share, _divide_names([gpu.name for gpu in gpus], count, "a GPU")))
    return _divide_cores(settings.cpu_mask, count)


def copies_that_fit(gpus: Sequence[Device], whole_copy: int) -> list[Share]:
    """One share for each GPU that has room for that many bytes, or else one for the machine."""
    roomy = [gpu for gpu in gpus if holds(gpu.free_memory, whole_copy)]
    return [Share([gpu.name]) for gpu in roomy] if len(roomy) > 1 else [Share()]


def holds(free: int, whole_copy: int) -> bool:
    return free >= whole_copy + _WORKING_BYTES


def _divide_names(names: Sequence[str], count: int, kind: str) -> list[Sequence[str]]:
    if count > len(names):
        raise ModelError(
            f"{count} replicas need {kind} each, and it may use only {', '.join(names)}. "
            'Lower replicas, or set devices = ["CPU"] to divide the cores instead.'
        )
    return _split(names, count)


def _divide_cores(mask: Sequence[int], count: int) -> list[Share]:
    cores = system.physical_cores(mask)
    if count > len(cores):  # A small virtual machine may have only the threads of one core.
        cores = [[thread] for thread in mask or sorted(system.allowed_cores())]
    if count > len(cores):
        raise ModelError(f"{count} replicas need a core each, and it may use {len(cores)}.")
    nodes = [[core for core in cores if core[0] in node] for node in system.numa_nodes()]
    nodes = list(filter(None, nodes)) or [cores]
    if count % len(nodes) or count // len(nodes) > min(map(len, nodes)):
        groups = _split([core for node in nodes for core in node], count)
    else:
        groups = [group for node in nodes for group in _split(node, count // len(nodes))]
    # A container's quota may be for fewer cores than it can see.
    share_of_quota = min(system.core_count(mask) / len(cores), 1)
    return [
        Share(
            cpu_mask=sorted(chain(*group)) if system.CAN_CONFINE else (),
            n_threads=max(int(len(group) * share_of_quota), 1),
        )
        for group in groups
    ]


def _split(items: Sequence[T], count: int) -> list[Sequence[T]]:
    """`count` runs of neighbours, whose lengths differ by one at most."""
    return [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]
