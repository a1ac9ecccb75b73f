"""An SQLite file that is used from a thread of its own.

It keeps SQLite's rollback journal, because a write-ahead log cannot be opened on a full disk, and
full syncing, because a job moves on once it has committed.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias, TypeVar

from corral.errors import Unavailable
from corral.service.format_version import format_version

VERSION = 1
"""The format of the catalog and of the journals."""

_LOCK_SECONDS = 10

T = TypeVar("T")
Work: TypeAlias = Callable[[sqlite3.Connection], T]

_log = logging.getLogger(__name__)


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        _log.error("Cannot use the files of batches: %s", error)
        cause = error.strerror if isinstance(error, OSError) else error
        message = f"The server cannot use its files of batches: {cause}."
        raise Unavailable(message, code="storage_unavailable") from error


class Database:
    def __init__(self, path: Path, schema: Sequence[str]) -> None:
        self.path = path
        self._schema = schema
        self._thread = ThreadPoolExecutor(1, "batches")
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._run, "BEGIN", work))

    async def write(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._run, "BEGIN IMMEDIATE", work))

    async def close(self) -> None:
        """Returns once any work that has begun is over."""
        await asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)

    def _close(self) -> None:
        if self._connection:
            self._connection.close()

    def _run(self, begin: str, work: Work[T]) -> T:
        with storage_errors():
            self._connection = connection = self._connection or self._connect()
            if format_version(connection, VERSION) == 0:
                _transact(connection, "BEGIN IMMEDIATE", self._create)
            return _transact(connection, begin, work)

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)
        connection = sqlite3.connect(self.path, timeout=_LOCK_SECONDS, isolation_level=None)
        connection.row_factory = sqlite3.Row
        return connection

    def _create(self, connection: sqlite3.Connection) -> None:
        if format_version(connection, VERSION) == 0:  # Another server may have been quicker.
            for statement in (*self._schema, f"PRAGMA user_version = {VERSION}"):
                connection.execute(statement)


def _transact(connection: sqlite3.Connection, begin: str, work: Work[T]) -> T:
    with connection:
        connection.execute(begin)
        return work(connection)
