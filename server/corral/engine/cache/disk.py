"""Saved states on disk, in a folder and under a size limit that all of a server's models share."""

import logging
import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from corral.engine.cache import state_file
from corral.engine.cache.disk_space import file_name, files_to_evict, stored_in
from corral.engine.cache.state_file import Origin, StateFile, Unusable
from corral.engine.cache.state_store import Prefix, StateStore

_MOST_PENDING = 2
"""A caller may have this many states waiting to be written, since each is a copy in memory."""
_ABANDONED_SECONDS = 3600

_log = logging.getLogger(__name__)


class DiskStateStore(StateStore):
    """Eviction deletes an automatic file. A named file loses its state but keeps its tokens."""

    def __init__(self, folder: Path, most_bytes: int, origin: Origin) -> None:
        self._automatic, self._named = folder / "automatic", folder / "named"
        for each in (folder.parent, folder, self._automatic, self._named):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._most_bytes = most_bytes
        self._origin = origin
        self._changing = FileLock(folder / "lock", mode=0o600)
        """This keeps other workers from changing a file that this one has chosen to evict."""
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="disk-writer")
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="disk-reader")
        self._paths: dict[Prefix, Path] = {}
        self._unwritten: dict[Prefix, bytearray] = {}
        for path in self._automatic.glob(f"{origin.fingerprint[:16]}-*.kv"):
            with suppress(OSError, Unusable):
                self._paths[state_file.describe(path, origin)] = path
        for partial in folder.glob("*/*.draft"):  # These are partial files of a killed worker.
            with suppress(OSError):
                if partial.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    partial.unlink()

    def entries(self) -> list[Prefix]:
        return list(self._paths)

    def read(self, entry: Prefix) -> Future[bytearray | None]:
        return self._reader.submit(self._read, entry)

    def refresh(self, entry: Prefix) -> bool:
        if entry in self._unwritten:
            return True
        try:
            os.utime(self._paths[entry])
        except (KeyError, OSError):  # Another model's worker needed the room.
            self.discard(entry)
            return False
        return True

    def put(self, entry: Prefix, state: bytearray, outgrown: Sequence[Prefix] = ()) -> None:
        pending = sum(other.caller == entry.caller for other in list(self._unwritten))
        if len(state) < self._most_bytes and pending < _MOST_PENDING:
            name = f"{self._origin.fingerprint[:16]}-{uuid.uuid4().hex}"
            path = self._automatic / file_name(name, entry.caller)
            self._paths[entry], self._unwritten[entry] = path, state
            self._writer.submit(self._keep, path, entry, state, outgrown)

    def discard(self, entry: Prefix) -> None:
        if path := self._paths.pop(entry, None):
            self._writer.submit(path.unlink, missing_ok=True)  # It follows any pending write.

    def save_named(self, name: str, owner: str, file: StateFile) -> None:
        """Return when the file has been written."""
        self._writer.submit(self._write, self._named / file_name(name, owner), file, owner).result()

    def read_named(self, name: str, owner: str) -> StateFile:
        os.utime(path := self._named / file_name(name, owner))
        return state_file.read(path, self._origin)

    def erase_named(self, name: str, owner: str) -> None:
        with self._changing:
            (self._named / file_name(name, owner)).unlink()

    def finish(self) -> None:
        """Wait for the writes that are under way."""
        self._writer.submit(lambda: None).result()

    def _read(self, entry: Prefix) -> bytearray | None:
        state = self._unwritten.get(entry)
        if not state and (path := self._paths.get(entry)):
            try:
                os.utime(path)
                state = state_file.read(path, self._origin).state
            except (OSError, Unusable) as error:
                _log.warning("A saved prefix is passed over: %s", error)
        if not state:
            self.discard(entry)
        return state or None

    def _keep(
        self, path: Path, entry: Prefix, state: bytearray, outgrown: Sequence[Prefix]
    ) -> None:
        old_paths = [old for old in map(self._paths.get, outgrown) if old]
        try:
            self._write(path, StateFile(entry, state), entry.caller, old_paths)
            for old in old_paths:
                self._delete(old)
        except OSError as error:
            _log.warning("A prefix could not be saved: %s", error.strerror)
            self._paths.pop(entry, None)
        finally:
            del self._unwritten[entry]

    def _write(
        self, path: Path, file: StateFile, owner: str, outgrown: Sequence[Path] = ()
    ) -> None:
        size = len(file.state) + 5 * len(file.entry.tokens) + 512
        with self._changing:
            stored = *stored_in(self._automatic, named=False), *stored_in(self._named, named=True)
            others = [other for other in stored if other.path != path]
            for other in files_to_evict(others, self._most_bytes, owner, size, outgrown):
                if other.named:
                    state_file.drop_state(other.path)
                else:
                    self._delete(other.path)
            state_file.write(path, self._origin, file)

    def _delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        for entry, at in list(self._paths.items()):
            if at == path:
                self._paths.pop(entry, None)
