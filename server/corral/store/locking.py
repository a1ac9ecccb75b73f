"""Changing the store safely: one process at a time, and each file atomically."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_PRIVATE_MODE = 0o700


@contextmanager
def lock_entry(folder: Path, home: Path) -> Iterator[None]:
    for each in (home, folder.parent, folder):
        each.mkdir(_PRIVATE_MODE, parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another process that is fetching the same model", file=sys.stderr)
        held = lock.acquire()
    with held:
        yield


def replace_file(path: Path, content: bytes) -> None:
    temporary = path.with_suffix(".draft")
    try:
        temporary.write_bytes(content)
        move_durably(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def move_durably(path: Path, target: Path) -> Path:
    # Without the sync, a power cut could leave the name of a finished file on half of one.
    with path.open("rb") as file:
        os.fsync(file)
    return path.replace(target)
