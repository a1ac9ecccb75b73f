"""Choosing which state files to evict when a new one would take the folder past its limit."""

import errno
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corral.engine.cache import state_file

_BLOCK_BYTES = 4096
"""A file takes at least this much of the disk."""


class Stored(NamedTuple):
    path: Path
    named: bool
    owner: str
    """The caller that the file's name holds. The operator's files name none."""
    used_at: int
    size: int


def file_name(name: str, owner: str) -> str:
    return f"{name}@{owner}.kv" if owner else f"{name}.kv"  # No client's name has an @.


def stored_in(folder: Path, *, named: bool) -> Iterator[Stored]:
    for path in folder.glob("*.kv"):
        with suppress(FileNotFoundError):  # Other workers delete files too.
            status, owner = path.stat(), path.stem.partition("@")[2]
            yield Stored(path, named, owner, status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES))


def files_to_evict(
    files: list[Stored], most_bytes: int, owner: str, size: int, outgrown: Collection[Path]
) -> list[Stored]:
    """The files that make room for `size` more bytes of `owner`'s, from whoever has most.

    Automatic files go first. A named file loses only its state and keeps its tokens, and only for
    another owner that has less. The operator's named files lose nothing.
    """
    held = Counter({owner: max(size, _BLOCK_BYTES)})
    offers: dict[str, list[Stored]] = {}
    for file in sorted(files, key=lambda f: (not f.named, f.path in outgrown, -f.used_at)):
        held[file.owner] += file.size
        if not file.named or file.owner not in ("", owner):
            offers.setdefault(file.owner, []).append(file)  # The last is the first to go.

    def claim(other: str) -> float:
        return held[other] if other else math.inf  # The operator's automatic files go first.

    chosen = []
    while held.total() > most_bytes:
        largest = max((other for other in offers if offers[other]), key=claim, default=None)
        if largest is None or (owner and claim(largest) < held[owner]):
            raise OSError(errno.EDQUOT, "It does not fit in cache_disk beside the named states")
        file = offers[largest].pop()
        kept = max(state_file.size_without_state(file.path), _BLOCK_BYTES) if file.named else 0
        if (freed := file.size - kept) > 0:
            held[largest] -= freed
            chosen.append(file)
    return chosen
