"""Where a model goes and how large it is there, as plain data."""

from dataclasses import dataclass
from typing import TypeAlias

from corral.backends.llama.buffers import Buffers

Usage: TypeAlias = dict[str, Buffers]
"""What a plan takes of each device's memory, by the device's name."""


@dataclass(frozen=True)
class Placement:
    gpus: tuple[str, ...] = ()
    gpu_layers: int = 0
    """How many layers go on GPUs. llama.cpp takes the output layer first, then the last ones."""
    split: tuple[float, ...] = ()
    """Each GPU's share of those layers."""
    main_gpu: str | None = None
    """The GPU that gets the projector and the draft model."""
    host_experts: int = 0
    """How many of the first layers keep their experts on the host."""


@dataclass(frozen=True)
class Plan:
    placement: Placement
    ctx_size: int
    kv_size: int
    parallel: int
    slots: int
    swa_full: bool = True
    cell_lists: bool = True
    drafts: bool = False
    """Whether the draft model or the MTP head is loaded."""
    undoes: bool = False
    """Whether a recurrent model without those keeps the states that take a draft back."""
