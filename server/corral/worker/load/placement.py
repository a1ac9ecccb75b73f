"""Which devices a model goes on, and how many of its layers. Plain data in and out."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from corral.errors import ModelError
from corral.modelinfo.footprint import SMALLEST_KV, Footprint
from corral.protocol import Device, Load

_WORKING_BYTES = 2**30
"""The memory that is left free on each GPU for compute buffers and the driver."""
_CELLS_TO_FIT, _SLOTS_TO_FIT = 8192, 4
"""The KV memory that the layers on a GPU must leave room for, unless the settings give sizes."""


@dataclass(frozen=True)
class Placement:
    host: Device
    gpus: list[Device]
    gpu_layers: int
    """How many layers go on GPUs. llama.cpp takes the output layer first, then the last ones."""
    host_weights: int
    """The bytes of the weights that stay in the host's memory."""
    gpu_share: float
    """The share of the KV memory that is on GPUs. Each layer's part lies with its weights."""
    uses_host: bool
    is_paged: bool
    """Whether the host's weights do not fit, and so are read from the file as they are needed."""

    @property
    def gpu_names(self) -> list[str]:
        return [gpu.name for gpu in self.gpus]

    @property
    def device_names(self) -> list[str]:
        return self.gpu_names + [self.host.name] * self.uses_host

    @property
    def host_room(self) -> int:
        return self.host.free_memory - self.host_weights

    def state_room(self, devices: Sequence[Device], copied_weights: int) -> int:
        """The bytes of the largest KV memory that fits on `devices`, once the weights are there."""
        free = {device.name: device.free_memory for device in devices}
        # The system counts weights that are mapped from their file as free memory.
        on_host = max(min(self.host_room - copied_weights, free[self.host.name]), 0)
        on_gpus = sum(free[name] for name in self.gpu_names)
        shares = ((on_host, 1 - self.gpu_share), (on_gpus, self.gpu_share))
        return int(min(room / share for room, share in shares if share))


def place(spec: Load, devices: Sequence[Device], footprint: Footprint) -> Placement:
    host = next(device for device in devices if device.kind == "cpu")
    gpus = _chosen(spec.devices, devices)
    layers = list(enumerate(footprint.layers))[::-1]
    cells, slots = spec.kv_size or spec.ctx_size or _CELLS_TO_FIT, spec.parallel or _SLOTS_TO_FIT
    weights = [footprint.output]
    weights += [layer.weights - layer.experts * (at < spec.n_cpu_moe) for at, layer in layers]
    states = [0] + [layer.state.total(cells, slots) for _, layer in layers]

    count = spec.n_gpu_layers
    if count is None:
        room = sum(max(gpu.free_memory - _WORKING_BYTES, 0) for gpu in gpus)
        count = sum((room := room - w - s) >= 0 for w, s in zip(weights, states, strict=True))
    count = 0 if not gpus else len(weights) if count < 0 else min(count, len(weights))
    experts_stay = any(layer.experts for layer in footprint.layers[: spec.n_cpu_moe])
    host_weights = max(footprint.weights - sum(weights[:count]), 0)
    beside_weights = footprint.total(SMALLEST_KV, slots=1) - footprint.weights
    return Placement(
        host=host,
        gpus=gpus if count else [],
        gpu_layers=count,
        host_weights=host_weights,
        gpu_share=sum(states[:count]) / sum(states) if any(states) else float(count > 0),
        uses_host=count < len(weights) or experts_stay,
        is_paged=host_weights + beside_weights > host.free_memory,
    )


def _chosen(names: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    if not names:  # Like llama.cpp, this takes integrated GPUs only if there is no discrete one.
        discrete = [device for device in devices if device.kind == "gpu"]
        return discrete or [device for device in devices if device.kind == "igpu"]
    chosen: dict[str, Device] = {}
    for name in names:
        matched = [each for each in devices if fnmatchcase(each.name.lower(), name.lower())]
        if not matched:
            known = ", ".join(device.name for device in devices)
            raise ModelError(f"No device is named {name}. The devices are: {known}.")
        chosen |= {device.name: device for device in matched if device.kind != "cpu"}
    return list(chosen.values())
