"""The SQLite file of stored responses: opening it safely, and using it off the event loop."""

import logging
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

from corral.errors import Unavailable
from corral.service import RequestContext
from corral.service.format_version import format_version
from corral.service.threads import FairThreads

VERSION = 1
FILE_NAME = "responses.sqlite3"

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

_ROW_BYTES = 200
"""What a row takes in the file beside its body: its ids, and its entries in the indexes."""
_SIZE_OF_RESPONSE = f"""(SELECT length({{0}}.body) + {_ROW_BYTES}
    + coalesce(sum(length(items.body) + 2 * coalesce(length(items.id), 0) + {_ROW_BYTES}), 0)
    FROM items WHERE response = {{0}}.key)"""
_HOLDINGS = (
    "CREATE TABLE holdings (caller TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
    f"""INSERT INTO holdings SELECT caller, sum({_SIZE_OF_RESPONSE.format("responses")})
        FROM responses GROUP BY caller""",
    "CREATE INDEX responses_by_caller ON responses (caller, key)",
    f"""CREATE TRIGGER response_added AFTER INSERT ON responses BEGIN
        INSERT INTO holdings VALUES (new.caller, length(new.body) + {_ROW_BYTES})
        ON CONFLICT (caller) DO UPDATE SET bytes = bytes + excluded.bytes;
    END""",
    f"""CREATE TRIGGER item_added AFTER INSERT ON items BEGIN
        UPDATE holdings
        SET bytes = bytes + length(new.body) + 2 * coalesce(length(new.id), 0) + {_ROW_BYTES}
        WHERE caller = (SELECT caller FROM responses WHERE key = new.response);
    END""",
    f"""CREATE TRIGGER response_dropped BEFORE DELETE ON responses BEGIN
        UPDATE holdings SET bytes = bytes - {_SIZE_OF_RESPONSE.format("old")}
        WHERE caller = old.caller;
    END""",
)
"""How many bytes each caller has stored. It is added to any file that lacks it.

Triggers keep it right even while an older server writes, so the format's version stays the same.
"""

_LIFETIME = "CREATE TABLE IF NOT EXISTS lifetime (key INTEGER PRIMARY KEY, seconds REAL NOT NULL)"
"""Its one row is the last `keep_responses` that was set. It is added to any file that lacks it."""

_Result = TypeVar("_Result")
_Work: TypeAlias = Callable[[sqlite3.Connection], _Result]
_log = logging.getLogger(__name__)


class Database:
    """Opens its file at the first use, and again after a failure. Other servers may share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = FairThreads(1, "responses")
        self._connection: sqlite3.Connection | None = None

    async def read(self, context: RequestContext, work: _Work[_Result]) -> _Result:
        return await self._run(context, partial(_transact, "BEGIN", work))

    async def write(self, context: RequestContext, work: _Work[_Result]) -> _Result:
        return await self._run(context, partial(_transact, "BEGIN IMMEDIATE", work))

    async def scrub(self, context: RequestContext) -> None:
        """Deleted rows are zeroed, but the write-ahead log has copies until it is emptied."""
        checkpoint = "PRAGMA wal_checkpoint(TRUNCATE)"
        if await self._run(context, lambda db: db.execute(checkpoint).fetchone()[0]):
            _log.warning("Another process is reading %s, so its log keeps deleted text", self._path)

    async def _run(self, context: RequestContext, work: _Work[_Result]) -> _Result:
        return await self._thread.run(context.memory.account, partial(self._on_thread, work))

    def _on_thread(self, work: _Work[_Result]) -> _Result:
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
    version = format_version(connection, VERSION)  # First, so that a newer file is left as it is.
    _use_write_ahead_log(connection)
    for setting in ("synchronous = NORMAL", "secure_delete = ON", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")
    if version == 0 or not _has_holdings(connection):
        _transact("BEGIN IMMEDIATE", _create_tables, connection)
    connection.execute(_LIFETIME)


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
    """Another server may have created the schema or the holdings since this one looked."""
    statements = _SCHEMA if format_version(connection, VERSION) == 0 else ()
    for statement in statements + (() if _has_holdings(connection) else _HOLDINGS):
        connection.execute(statement)


def _has_holdings(connection: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE name = 'holdings'"
    return connection.execute(query).fetchone() is not None


def _transact(begin: str, work: _Work[_Result], connection: sqlite3.Connection) -> _Result:
    with connection:
        connection.execute(begin)
        format_version(connection, VERSION)  # A newer server may upgrade the file at any time.
        return work(connection)
