"""The SQLite file of stored responses, which is used off the event loop."""

import logging
import sqlite3
import time
from functools import partial
from pathlib import Path

from corral.service import RequestContext
from corral.service.sqlite_file import Format, SqliteFile, T, Work, transaction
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

_log = logging.getLogger(__name__)


class Database:
    def __init__(self, path: Path) -> None:
        file_format = Format("stored responses", VERSION, _SCHEMA, _LOCK_SECONDS, _set_up)
        self._file = SqliteFile(path, file_format)
        self._thread = FairThreads(1, "responses")

    async def read(self, context: RequestContext, work: Work[T]) -> T:
        return await self._thread.run(context.memory.account, partial(self._file.read, work))

    async def write(self, context: RequestContext, work: Work[T]) -> T:
        return await self._thread.run(context.memory.account, partial(self._file.write, work))

    async def scrub(self, context: RequestContext) -> None:
        """Deleted rows are zeroed, but the write-ahead log has copies until it is emptied."""
        await self._thread.run(context.memory.account, self._empty_log)

    def _empty_log(self) -> None:
        with self._file.connected() as connection:
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                path = self._file.path
                _log.warning("Another process is reading %s, so its log keeps deleted text", path)


def _set_up(connection: sqlite3.Connection) -> None:
    _use_write_ahead_log(connection)
    for setting in ("synchronous = NORMAL", "secure_delete = ON", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")
    if not _has_holdings(connection):
        with transaction(connection):
            if not _has_holdings(connection):  # Another server may have been quicker.
                for statement in _HOLDINGS:
                    connection.execute(statement)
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


def _has_holdings(connection: sqlite3.Connection) -> bool:
    query = "SELECT 1 FROM sqlite_master WHERE name = 'holdings'"
    return connection.execute(query).fetchone() is not None
