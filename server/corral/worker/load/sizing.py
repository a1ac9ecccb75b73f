"""Choosing the sizes that the settings leave open: threads, context length, cells and slots."""

from typing import NamedTuple

from corral.backends.llama.context import MAX_SLOTS
from corral.errors import ModelError
from corral.modelinfo.footprint import SMALLEST_KV, StateCosts
from corral.protocol import Load
from corral.system import core_count

_SPARE_SLOTS = 32
"""The fewest finished sequences that the cache should have slots for."""


class Policy(NamedTuple):
    share: float
    """The share of the memory that is free after the weights that the KV memory may take."""
    most_cells: int
    contexts: int
    """How many sequences of full length are worth having room for."""
    parallel: int


# The whole KV memory is resident from the start, and a host's memory has other users.
CPU = Policy(share=0.4, most_cells=65_536, contexts=2, parallel=64)
GPU = Policy(share=0.7, most_cells=1_048_576, contexts=32, parallel=128)


class ContextSizes(NamedTuple):
    ctx_size: int
    kv_size: int
    parallel: int
    slots: int
    kv_bytes: int


def thread_count(spec: Load) -> int:
    return spec.n_threads or len(spec.cpu_mask) or core_count()


def choose_sizes(
    spec: Load, trained: int, costs: StateCosts, policy: Policy, free: int
) -> ContextSizes:
    """`trained` is the model's longest context, and `free` the bytes left after the weights."""
    budget = int(free * policy.share)
    affordable_slots = max(2, budget // 2 // costs.per_slot)
    parallel = spec.parallel or min(policy.parallel, affordable_slots // 2)
    wanted_slots = parallel + max(parallel, _SPARE_SLOTS)
    slots = max(parallel + 1, min(wanted_slots, affordable_slots, MAX_SLOTS))

    ctx_size = min(spec.ctx_size or trained, trained)
    affordable_cells = (budget - slots * costs.per_slot) // max(costs.per_cell, 1)
    wanted_cells = min(policy.contexts * trained, slots * ctx_size, policy.most_cells)
    least = ctx_size if spec.ctx_size else min(ctx_size, SMALLEST_KV)
    kv_size = spec.kv_size or max(least, min(wanted_cells, affordable_cells // 256 * 256))

    needed = costs.total(kv_size, slots)
    if needed > free and (spec.kv_size or spec.ctx_size or spec.parallel):
        raise ModelError(
            f"{kv_size} tokens of KV memory in {parallel} slots need {needed / 2**30:.1f} GiB, but "
            f"{free / 2**30:.1f} GiB is free. Lower kv_size, ctx_size or parallel."
        )
    return ContextSizes(min(ctx_size, kv_size), kv_size, parallel, slots, needed)
