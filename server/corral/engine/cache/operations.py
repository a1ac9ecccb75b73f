"""Changes to the KV memory as plain data. `PrefixCache` queues them, and `Tiers` applies them."""

from typing import NamedTuple, TypeAlias

from corral.engine.cache.state_store import Prefix
from corral.engine.sequence import Sequence


class Share(NamedTuple):
    """Give the empty slot `target` the cells of `source` up to `position`. Nothing is copied."""

    source: int
    target: int
    position: int


class Truncate(NamedTuple):
    slot: int
    position: int


class Clear(NamedTuple):
    slot: int


class Shift(NamedTuple):
    """Drop the `discard` cells after a slot's first `keep`. Later positions fall by `discard`."""

    slot: int
    keep: int
    discard: int
    shares_cells: bool


class Offload(NamedTuple):
    """Offer the RAM state store a slot that is about to be evicted."""

    slot: int
    prefix: Prefix
    unshared_cells: int


class Restore(NamedTuple):
    """Begin to read a stored state for a newly admitted sequence, if that would save it work."""

    sequence: Sequence


Operation: TypeAlias = Share | Truncate | Clear | Shift | Offload | Restore
