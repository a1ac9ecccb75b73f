"""One process at a time changes an entry of the store."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_PRIVATE = 0o700


@contextmanager
def alone_in(folder: Path, home: Path) -> Iterator[None]:
    for each in (home, folder.parent, folder):
        each.mkdir(_PRIVATE, parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Waiting for another process that is fetching the same model", file=sys.stderr)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
