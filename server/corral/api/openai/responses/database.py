"""The SQLite file of stored responses: opening it safely, and using it off the event loop."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from corral.errors import Unavailable

VERSION = 1

_LOCK_SECONDS = 2
_SCHEMA = (
    """CREATE TABLE responses (
        key INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        caller TEXT NOT NULL,
        previous_id TEXT,
        stored_at REAL NOT NULL,
        inputs INTEGER NOT NULL,  -- how many of its items are input; the rest are output
        body BLOB NOT NULL  -- without the output
    )""",
    "CREATE INDEX responses_by_age ON responses (stored_at)",
    """CREATE TABLE items (
        response INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
        position INTEGER NOT NULL,
        id TEXT,  -- null for a reference to another item
        body BLOB NOT NULL,
        PRIMARY KEY (response, position)
    )""",
    "CREATE INDEX items_by_id ON items (id, response)",
    f"PRAGMA user_version = {VERSION}",
)

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class Database:
    """Opens its file at the first use, and again after a failure. Other servers may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "responses")
        self._connection: sqlite3.Connection | None = None

    async def read(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        return await self._run(lambda connection: _transact(connection, "BEGIN", work))

    async def write(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        return await self._run(lambda connection: _transact(connection, "BEGIN IMMEDIATE", work))

    async def scrub(self) -> None:
        """Deleted rows are zeroed, but the write-ahead log has copies until it is emptied."""
        checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)"
        if await self._run(lambda connection: connection.execute(checkpoint).fetchone()[0]):
            _log.warning("Another process is reading %s, so its log keeps deleted text", self._path)

    async def _run(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(self._on_thread, work))

    def _on_thread(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        try:
            if self._connection is None:
                self._connection = _connect(self._path)
                _prepare(self._connection)
            return work(self._connection)
        except (sqlite3.Error, OSError) as error:
            if self._connection is not None:
                self._connection.close()
                self._connection = None
            _log.error("Cannot use %s: %s", self._path, error)
            cause = error.strerror if isinstance(error, OSError) else error
            message = f"The server cannot use its stored responses: {cause}."
            raise Unavailable(message, code="storage_unavailable") from error


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its side files the same mode.
    return sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None)


def _prepare(connection: sqlite3.Connection) -> None:
    version = _version(connection)  # First, so that a newer file is left as it is.
    _use_write_ahead_log(connection)
    for setting in ("synchronous = NORMAL", "secure_delete = ON", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")
    if version == 0:
        _transact(connection, "BEGIN IMMEDIATE", _create_tables)


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for this lock, which two servers on a new file both want."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _create_tables(connection: sqlite3.Connection) -> None:
    if _version(connection) == 0:  # Another server may have been first.
        for statement in _SCHEMA:
            connection.execute(statement)


def _transact(
    connection: sqlite3.Connection, begin: str, work: Callable[[sqlite3.Connection], _Result]
) -> _Result:
    with connection:
        connection.execute(begin)
        _version(connection)  # A newer server may upgrade the file at any time.
        return work(connection)


def _version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise sqlite3.DatabaseError(
            f"a newer corral wrote them, in format {version}, and this one reads format {VERSION}"
        )
    return version
