"""Which devices a model goes on, and how many of its layers. Plain data in and out."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from corral.errors import ModelError
from corral.modelinfo.footprint import Footprint
from corral.protocol import Device, Load

_WORKING_BYTES = 2**30
"""Left on each GPU for compute buffers and the driver."""
_CELLS_TO_FIT = 8192
"""The KV memory that the layers on a GPU must leave room for, unless the settings say."""


@dataclass(frozen=True)
class Placement:
    host: Device
    gpus: list[Device]
    gpu_layers: int
    """As llama.cpp counts: the output layer first, then the others from the last."""
    host_weights: int
    """Bytes."""
    gpu_share: float
    """Of the KV memory, which lies with its layers."""
    uses_host: bool

    @property
    def gpu_names(self) -> list[str]:
        return [gpu.name for gpu in self.gpus]

    @property
    def device_names(self) -> list[str]:
        return self.gpu_names + [self.host.name] * self.uses_host


def place(spec: Load, devices: Sequence[Device], footprint: Footprint) -> Placement:
    host = next(device for device in devices if device.kind == "cpu")
    gpus = _chosen(spec.devices, devices)
    layers = list(enumerate(footprint.layers))[::-1]
    cells = spec.kv_size or spec.ctx_size or _CELLS_TO_FIT
    weights = [footprint.output]
    weights += [layer.weights - layer.experts * (at < spec.n_cpu_moe) for at, layer in layers]
    states = [0] + [
        layer.per_cell * cells + layer.per_slot * (spec.parallel or 4) for _, layer in layers
    ]

    count = spec.n_gpu_layers
    if count is None:
        room = sum(max(gpu.free_memory - _WORKING_BYTES, 0) for gpu in gpus)
        count = sum((room := room - w - s) >= 0 for w, s in zip(weights, states, strict=True))
    count = 0 if not gpus else len(weights) if count < 0 else min(count, len(weights))
    experts_stay = any(layer.experts for layer in footprint.layers[: spec.n_cpu_moe])
    return Placement(
        host=host,
        gpus=gpus if count else [],
        gpu_layers=count,
        host_weights=max(footprint.weights - sum(weights[:count]), 0),
        gpu_share=sum(states[:count]) / sum(states) if any(states) else float(count > 0),
        uses_host=count < len(weights) or experts_stay,
    )


def _chosen(names: Sequence[str], devices: Sequence[Device]) -> list[Device]:
    if not names:  # As llama.cpp does: the discrete GPUs or, with none, the integrated ones.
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
