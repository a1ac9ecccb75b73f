"""Choosing which of corral's CPU kernels a model gets, from the settings and the free memory."""

import logging
from collections.abc import Callable
from pathlib import Path

from corral.backends.kernels import isa
from corral.backends.kernels.cpu_kernels import CpuKernels
from corral.backends.kernels.machine_code import MachineCode
from corral.backends.kernels.packing import Packer
from corral.backends.llama.graph import accelerator
from corral.errors import ModelError
from corral.protocol import Load
from corral.worker.load.planner import Planned

_SECOND_COPY_SHARE = 0.5
"""A second copy of the weights may take this share of the memory that the model leaves free."""

_log = logging.getLogger(__name__)


def choose_kernels(
    spec: Load, planned: Planned, threads: int, progress: Callable[[float], None]
) -> CpuKernels | None:
    if not (chosen := _instruction_set(spec)):
        return None
    code = MachineCode(chosen, Path(spec.kernel_folder) if spec.kernel_folder else None)
    try:
        code.callback()
    except OSError as error:  # The system's policy forbids memory that can be executed.
        _log.warning("llama.cpp's kernels are used, since corral's cannot run here: %s", error)
        return None
    # A GPU or BLAS takes over large batches, and reads the weights as the file has them.
    keeps_originals = bool(planned.plan.placement.gpus or accelerator())
    packs = not (spec.no_extra_bufts or planned.is_paged)
    packs &= not keeps_originals or _has_room_for_a_second_copy(spec, planned)
    packer, total = Packer(chosen, threads, locks=spec.use_mlock), max(planned.host_weights, 1)
    packer.on_packed = lambda size: progress(min(size / total, 1))
    return CpuKernels(code, packer if packs else None, keeps_originals)


def _instruction_set(spec: Load) -> isa.Isa | None:
    supported = {each.name: each for each in isa.supported()}
    if spec.cpu_kernels is True:
        return next(iter(supported.values()), None)
    if spec.cpu_kernels not in supported:
        known = ", ".join(supported) or "none of those that corral has kernels for"
        raise ModelError(f"cpu_kernels names {spec.cpu_kernels}, and this CPU has: {known}.")
    return supported[spec.cpu_kernels]


def _has_room_for_a_second_copy(spec: Load, planned: Planned) -> bool:
    fits = planned.host_weights <= planned.host_room * _SECOND_COPY_SHARE
    return fits if spec.batch_weights is None else spec.batch_weights
