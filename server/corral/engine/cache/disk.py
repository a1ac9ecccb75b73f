"""Saved states on disk, in a folder and under a size limit that all of a server's models share."""

import logging
import os
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from corral.engine.cache import state_file
from corral.engine.cache.disk_space import file_name, giving_way, stored_in
from corral.engine.cache.state_file import Origin, StateFile, Unusable
from corral.engine.cache.state_store import Saved, StateStore

_MOST_PENDING = 2
"""For each key. A state that waits to be written is a copy in memory."""
_ABANDONED_SECONDS = 3600

_log = logging.getLogger(__name__)


class DiskStateStore(StateStore):
    """Files that it makes by itself leave when room is needed. Named ones stay."""

    def __init__(self, folder: Path, most_bytes: int, origin: Origin) -> None:
        self._automatic, self._named = folder / "automatic", folder / "named"
        for each in (folder.parent, folder, self._automatic, self._named):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._most_bytes = most_bytes
        self._origin = origin
        self._changing = FileLock(folder / "lock", mode=0o600)
        """Keeps other workers from changing a file that this one has chosen to give way."""
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="disk")
        self._paths: dict[Saved, Path] = {}
        self._unwritten: dict[Saved, bytearray] = {}
        for path in self._automatic.glob(f"{origin.fingerprint[:16]}-*.kv"):
            with suppress(OSError, Unusable):
                self._paths[state_file.describe(path, origin)] = path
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
                return state_file.read(path, self._origin).state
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
        pending = sum(other.caller == entry.caller for other in list(self._unwritten))
        if len(state) < self._most_bytes and pending < _MOST_PENDING:
            name = f"{self._origin.fingerprint[:16]}-{uuid.uuid4().hex}"
            path = self._automatic / file_name(name, entry.caller)
            self._paths[entry], self._unwritten[entry] = path, state
            self._writer.submit(self._keep, path, entry, state, outgrown)

    def discard(self, entry: Saved) -> None:
        if path := self._paths.pop(entry, None):
            self._writer.submit(path.unlink, missing_ok=True)  # after its write, if that waits

    def save_named(self, name: str, owner: str, file: StateFile) -> None:
        """Returns when the file has been written."""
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

    def _keep(self, path: Path, entry: Saved, state: bytearray, outgrown: Sequence[Saved]) -> None:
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
        self, path: Path, file: StateFile, holder: str, outgrown: Sequence[Path] = ()
    ) -> None:
        size = len(file.state) + 5 * len(file.entry.tokens) + 512
        with self._changing:
            stored = stored_in(self._automatic, named=False) + stored_in(self._named, named=True)
            others = [other for other in stored if other.path != path]
            for other in giving_way(others, self._most_bytes, holder, size, outgrown):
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
