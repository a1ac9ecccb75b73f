"""Background work, which runs only behind interactive requests.

A key's background work counts as a caller of its own. So whatever is shared fairly among callers,
such as threads, caches and leases, never counts it against the same key's interactive requests.
"""

BACKGROUND_PRICE = 4
"""For the time that background work takes, interactive work is owed this many times as much."""

_SUFFIX = "+background"


def background_caller(caller: str) -> str:
    return caller + _SUFFIX


def is_background(caller: str) -> bool:
    return caller.endswith(_SUFFIX)
