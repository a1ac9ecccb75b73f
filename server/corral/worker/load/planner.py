"""Fitting a model to this machine: it joins the devices, the dry run and the choice."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from corral.backends.llama.devices import HOST, add_rpc_servers, find_devices, measured
from corral.modelinfo.kinds import kind_of
from corral.modelinfo.model_file import ModelFile
from corral.worker.load.dry_run import DryRun
from corral.worker.load.fit import fit
from corral.worker.load.plan import Plan, Usage
from corral.worker.load.rooms import Rooms, find_rooms

_STEP_DOWN = 0.75
"""After a failed allocation, the next plan may take this share of what the last one would have."""
_GPU_SETTINGS = ("n_gpu_layers", "tensor_split", "main_gpu")

_log = logging.getLogger(__name__)


class Planned(NamedTuple):
    plan: Plan
    usage: Usage
    is_paged: bool
    """Whether the host's weights do not fit, and so are read from the file as they are needed."""
    rooms: Rooms
    whole_picture_tokens: int

    @property
    def host_weights(self) -> int:
        return self.usage[HOST].weights

    @property
    def host_room(self) -> int:
        """The host's memory that is still free once the model has grown to its full size."""
        return self.rooms[HOST].free - self.rooms.taken(self.usage)[HOST]


class Planner:
    def __init__(self, file: ModelFile) -> None:
        self._spec = file.spec
        if kind_of(file).ability != "complete":  # The server's sizes reach these models too.
            self._spec = replace(file.spec, kv_size=None, parallel=None)
        add_rpc_servers(self._spec.rpc)
        self._rooms = find_rooms(self._spec, find_devices(), measured)
        self._oracle = DryRun(file)
        self._demand = self._oracle.demand()

    def choose(self) -> Planned:
        chosen = fit(self._spec, self._demand, self._rooms, self._oracle)
        picture = self._oracle.whole_picture_tokens(chosen.plan.placement)
        return Planned(*chosen, self._rooms, picture)

    def step_down(self, failed: Planned) -> Planned:
        """llama.cpp does not say which device was full, so any GPUs are taken to be at fault."""
        taken, suspects = self._rooms.taken(failed.usage), failed.plan.placement.gpus or (HOST,)
        self._rooms = self._rooms.capped({name: int(_STEP_DOWN * taken[name]) for name in suspects})
        return self.choose()

    def warn_of_shortfalls(self, planned: Planned) -> None:
        spec, name, plan = self._spec, self._spec.name, planned.plan
        if not self._rooms.gpus and (asked := [key for key in _GPU_SETTINGS if getattr(spec, key)]):
            _log.warning(
                "%s: %s is set, but the model has no GPU to use, so it runs on the CPU. "
                "`corral devices` lists what llama.cpp can use.",
                *(name, asked[0]),
            )
        elif self._rooms.gpus and not plan.placement.gpus:
            _log.warning("%s: the GPU has no room for it, so it runs on the CPU.", name)
        if planned.is_paged and not spec.use_mmap:
            _log.warning("%s: its weights do not fit in RAM, so they are paged from disk.", name)
        if plan.ctx_size < self._demand.useful:
            _log.warning(
                "%s: there is memory for only %d tokens of context. For %d, unload other models, "
                "set cache_type_k and cache_type_v to q8_0, or use a smaller weight type.",
                *(name, plan.ctx_size, self._demand.useful),
            )
        if self._demand.drafter and not plan.drafts:
            _log.info("%s: its drafter is left out, for want of memory.", name)
