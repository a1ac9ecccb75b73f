"""The messages between the front and a worker, and their framing.

The front sends `Load` once, and the worker answers with any number of `Loading`, then `Ready` or
`LoadFailed`. After that an `EngineJob` is answered by `Accepted`, and then by `Delta`s until
every choice has ended or by one result. Any other job gets its result at once. `Failed` may end
any job at any point.
"""

# ruff: noqa: F403
from corral.protocol.commands import *
from corral.protocol.framing import *
from corral.protocol.reports import *
from corral.protocol.values import *
