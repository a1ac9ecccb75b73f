"""Which GPUs a model may use, and how much of each device's memory. Plain data in and out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from corral.backends.llama.devices import HOST
from corral.errors import ModelError
from corral.protocol import Device, Load
from corral.protocol.gpus import free_beside, free_on, is_named, matching_gpus
from corral.worker.load.plan import Usage

GPU_MARGIN = 640 * 2**20
"""This stays free on each GPU, for what a driver and its libraries allocate as they run."""


@dataclass(frozen=True)
class Room:
    """The memory of one device."""

    free: int
    margin: int = 0
    is_unified: bool = False
    """Whether it is a limit on a GPU's use of the host's memory, and not a memory of its own."""
    awaited: int = 0
    """The bytes that the models which are still to load at the start need here."""
    sharers: int = 1
    """How many models will divide what is left over: this one, and those of them that generate."""


class Rooms(dict[str, Room]):
    """The host's room, and those of a model's GPUs in llama.cpp's order."""

    @property
    def gpus(self) -> tuple[str, ...]:
        return tuple(name for name in self if name != HOST)

    def taken(self, usage: Usage) -> dict[str, int]:
        """The bytes in each room. What is in a unified one is in the host's too."""
        taken = {name: usage[name].total if name in usage else 0 for name in self}
        taken[HOST] += sum(taken[name] for name in self if self[name].is_unified)
        return taken

    def capped(self, most: dict[str, int]) -> "Rooms":
        """These rooms, with no more than `most` bytes to be taken from those that it names."""
        smaller = {
            name: replace(room, free=min(room.free, most[name] + room.margin))
            for name, room in self.items()
            if name in most
        }
        return Rooms(self | smaller)


def find_rooms(
    spec: Load, devices: Sequence[Device], measured: Callable[[Device], Device]
) -> Rooms:
    """Only the devices that the model may use are `measured`."""
    others = spec.neighbours
    host = measured(next(device for device in devices if device.kind == "cpu"))
    usable = [measured(gpu) for gpu in _usable_gpus(spec, devices)]
    on_host = max(host.free_memory - others.promised, 0)
    rooms = Rooms({HOST: Room(free_beside(usable, on_host, others.on_igpu))})
    for gpu in usable:
        rooms[gpu.name] = Room(free_on(gpu, others.on_igpu), GPU_MARGIN, gpu.kind == "igpu")
    local = [device for device in devices if device.backend != "RPC"]
    for model in others.awaited:
        gpus = matching_gpus(model.devices, local)
        needs = {gpu.name: model.memory // len(gpus) + GPU_MARGIN for gpu in gpus}
        if not any(gpu.kind == "gpu" for gpu in gpus):
            needs[HOST] = model.memory
        for name in needs.keys() & rooms.keys():
            awaited, sharers = rooms[name].awaited + needs[name], rooms[name].sharers
            rooms[name] = replace(rooms[name], awaited=awaited, sharers=sharers + model.generates)
    return rooms


def _usable_gpus(spec: Load, devices: Sequence[Device]) -> list[Device]:
    for name in spec.devices:
        if not any(is_named(device, name) for device in devices):
            known = ", ".join(device.name for device in devices)
            raise ModelError(f"No device is named {name}. The devices are: {known}.")
    gpus = matching_gpus(spec.devices, devices)
    if not gpus or spec.n_gpu_layers == 0:
        return []
    names = ", ".join(gpu.name for gpu in gpus)
    if (main := spec.main_gpu or 0) >= len(gpus):
        raise ModelError(f"main_gpu is {main}, and counts from 0 among these: {names}.")
    if len(spec.tensor_split) > len(gpus):
        raise ModelError(f"tensor_split has {len(spec.tensor_split)} shares for these: {names}.")
    return [gpus[main]] if spec.split_mode == "none" else gpus
