"""Choosing which state files give way when a new one would take the folder past its limit."""

import errno
import math
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corral.engine.cache import state_file

_BLOCK_BYTES = 4096
"""A smaller file takes as much of the disk."""


class Stored(NamedTuple):
    named: bool
    used_at: int
    size: int
    path: Path

    @property
    def holder(self) -> str:
        """The caller whose file it is. It is empty for the operator's."""
        return self.path.stem.partition("@")[2]


def file_name(name: str, holder: str) -> str:
    return f"{name}@{holder}.kv" if holder else f"{name}.kv"  # No client's name has an @.


def stored_in(folder: Path, *, named: bool) -> list[Stored]:
    found = []
    for path in folder.glob("*.kv"):
        with suppress(FileNotFoundError):  # Other workers delete too.
            status = path.stat()
            found.append(Stored(named, status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    return found


def giving_way(
    files: list[Stored], most_bytes: int, holder: str, size: int, outgrown: Collection[Path]
) -> list[Stored]:
    """The files that make room for `size` more bytes of `holder`'s, largest holder first.

    A holder gives its automatic files first. A named file gives only its computed part, and only
    to another holder that has less. The operator's named files give nothing.
    """
    held = Counter({holder: max(size, _BLOCK_BYTES)})
    offers: dict[str, list[Stored]] = {}
    for file in sorted(files, key=lambda f: (not f.named, f.path in outgrown, -f.used_at)):
        held[file.holder] += file.size
        if not file.named or file.holder not in ("", holder):
            offers.setdefault(file.holder, []).append(file)  # The last is the first to go.

    def claim(other: str) -> float:
        return held[other] if other else math.inf  # What no key holds has no share to defend.

    chosen = []
    while held.total() > most_bytes:
        largest = max((other for other in offers if offers[other]), key=claim, default=None)
        if largest is None or (holder and claim(largest) < held[holder]):
            raise OSError(errno.EDQUOT, "It does not fit in cache_disk beside the named states")
        file = offers[largest].pop()
        if (freed := file.size - _remainder(file)) > 0:
            held[largest] -= freed
            chosen.append(file)
    return chosen


def _remainder(file: Stored) -> int:
    return max(state_file.size_without_state(file.path), _BLOCK_BYTES) if file.named else 0
