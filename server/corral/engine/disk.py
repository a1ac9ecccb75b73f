"""Saved states on disk, in a folder and under a size limit that all of a server's models share."""

import errno
import logging
import os
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from corral.engine import state_file
from corral.engine.shelf import Saved, Shelf
from corral.engine.state_file import Unusable

_MOST_PENDING = 2
"""Each state that waits to be written is a copy in memory."""
_ABANDONED_SECONDS = 3600

_log = logging.getLogger(__name__)


class DiskShelf(Shelf):
    """Files that it makes by itself leave least recently used first. Named ones stay."""

    def __init__(self, folder: Path, most_bytes: int, fingerprint: str) -> None:
        self._automatic, self._named = folder / "automatic", folder / "named"
        for each in (folder.parent, folder, self._automatic, self._named):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._most_bytes = most_bytes
        self._fingerprint = fingerprint
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._pending = threading.Semaphore(_MOST_PENDING)
        self._paths: dict[Saved, Path] = {}
        self._unwritten: dict[Saved, bytearray] = {}
        for path in self._automatic.glob(f"{fingerprint[:16]}-*.kv"):
            with suppress(OSError, Unusable):
                self._paths[state_file.describe(path, fingerprint)] = path
        for draft in folder.glob("*/*.draft"):  # left by a worker that was killed
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    draft.unlink()

    def entries(self) -> list[Saved]:
        return list(self._paths)

    def read(self, entry: Saved) -> bytearray | None:
        if state := self._unwritten.get(entry):
            return state
        if path := self._paths.get(entry):
            try:
                os.utime(path)
                return state_file.read(path, self._fingerprint)[1]
            except (OSError, Unusable) as error:
                _log.warning("A saved prefix is passed over: %s", error)
                self.discard(entry)
        return None

    def refresh(self, entry: Saved) -> bool:
        if entry in self._unwritten:
            return True
        try:
            os.utime(self._paths[entry])
        except (KeyError, OSError):  # Another model's worker needed the room.
            self.discard(entry)
            return False
        return True

    def put(self, entry: Saved, state: bytearray, outgrown: Sequence[Saved] = ()) -> None:
        if len(state) < self._most_bytes and self._pending.acquire(blocking=False):
            path = self._automatic / f"{self._fingerprint[:16]}-{uuid.uuid4().hex}.kv"
            self._paths[entry], self._unwritten[entry] = path, state
            self._writer.submit(self._keep, path, entry, state, outgrown)

    def discard(self, entry: Saved) -> None:
        if path := self._paths.pop(entry, None):
            self._writer.submit(path.unlink, missing_ok=True)  # after its write, if that waits

    def save_named(self, name: str, entry: Saved, state: bytearray) -> Future[None]:
        return self._writer.submit(self._write, self._named_path(name), entry, state)

    def read_named(self, name: str) -> tuple[Saved, bytearray]:
        return state_file.read(self._named_path(name), self._fingerprint)

    def erase_named(self, name: str) -> None:
        self._named_path(name).unlink()

    def finish(self) -> None:
        """Wait for the writes that are under way."""
        self._writer.submit(lambda: None).result()

    def _named_path(self, name: str) -> Path:
        return self._named / f"{name}.kv"

    def _keep(self, path: Path, entry: Saved, state: bytearray, outgrown: Sequence[Saved]) -> None:
        old_paths = [old for old in map(self._paths.get, outgrown) if old]
        try:
            self._write(path, entry, state, old_paths)
            for old in old_paths:
                self._delete(old)
        except OSError as error:
            _log.warning("A prefix could not be saved: %s", error.strerror)
            self._paths.pop(entry, None)
        finally:
            del self._unwritten[entry]
            self._pending.release()

    def _write(
        self, path: Path, entry: Saved, state: bytearray, first_to_go: Sequence[Path] = ()
    ) -> None:
        named = sum(size for _, size, other in _files(self._named) if other != path)
        room = self._most_bytes - named - len(state) - 5 * len(entry.tokens) - 512
        if room < 0:
            raise OSError(errno.EDQUOT, "It does not fit in cache_disk beside the named states")
        files = sorted(_files(self._automatic), key=lambda file: (file[2] in first_to_go, -file[0]))
        for _, size, other in files:
            if (room := room - size) < 0:
                self._delete(other)
        state_file.write(path, self._fingerprint, entry, state)

    def _delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        for entry, at in list(self._paths.items()):
            if at == path:
                self._paths.pop(entry, None)


def _files(folder: Path) -> list[tuple[int, int, Path]]:
    """When each was last used, its size and its path."""
    found = []
    for path in folder.glob("*.kv"):
        with suppress(FileNotFoundError):  # Other workers delete too.
            status = path.stat()
            found.append((status.st_mtime_ns, status.st_size, path))
    return found
