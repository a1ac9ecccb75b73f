"""An SQLite file that is used from a thread of its own.

It keeps SQLite's rollback journal, because a write-ahead log cannot be opened on a full disk, and
full syncing, because a job moves on once it has committed.
"""

import asyncio
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from corral.service.sqlite_file import Format, SqliteFile, T, Work
from corral.service.storage_errors import storage_errors as errors_of

VERSION = 1
"""The format of the catalog and of the journals."""

_CONTENTS = "files of batches"

storage_errors = partial(errors_of, _CONTENTS, f"the {_CONTENTS}")


class Database:
    def __init__(self, path: Path, schema: Sequence[str]) -> None:
        self.path = path
        self._file = SqliteFile(path, Format(_CONTENTS, VERSION, schema, set_up=_name_columns))
        self._thread = ThreadPoolExecutor(1, "batches")

    async def read(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._file.read, work))

    async def write(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._file.write, work))

    async def close(self) -> None:
        """Returns once any work that has begun is over."""
        await asyncio.wrap_future(self._thread.submit(self._file.close))
        self._thread.shutdown(wait=False)


def _name_columns(connection: sqlite3.Connection) -> None:
    connection.row_factory = sqlite3.Row
