"""Background work does not take a model away from those who are using it."""

import time
from typing import TYPE_CHECKING

from corral.errors import Unavailable
from corral.protocol.background import is_background

if TYPE_CHECKING:
    from corral.pool.instance import Instance

_IN_USE_SECONDS = 60
"""A model counts as in use for this long after an interactive request."""


def check_may_evict(wanted: "Instance", victim: "Instance") -> None:
    leases = victim.leases
    was_interactive = leases.last_caller is not None and not is_background(leases.last_caller)
    is_recent = time.monotonic() - leases.last_used < _IN_USE_SECONDS
    in_use = leases.busy or (was_interactive and is_recent)
    if in_use and all(map(is_background, wanted.leases.callers)):
        raise Unavailable(
            f"A batch is waiting to load '{wanted.name}', in the place of a model that is in use.",
            code="model_in_use",
        )
