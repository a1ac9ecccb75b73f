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
    is_recent = time.monotonic() - victim.leases.last_interactive_use < _IN_USE_SECONDS
    if (victim.leases.busy or is_recent) and all(map(is_background, wanted.leases.callers)):
        raise Unavailable(
            f"A batch is waiting to load '{wanted.name}', in the place of a model that is in use.",
            code="model_in_use",
        )
