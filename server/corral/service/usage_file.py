"""The SQLite file of token counts. Servers that share it add to each other's."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import date
from pathlib import Path
from typing import NamedTuple

from corral.errors import Unavailable
from corral.service.format_version import format_version

VERSION = 1

_SCHEMA = """CREATE TABLE usage (
    day TEXT NOT NULL,  -- as 2027-01-31, in UTC
    caller TEXT NOT NULL,
    model TEXT NOT NULL,
    name TEXT,  -- the key's name when it was last counted, or null for a plain key
    requests INTEGER NOT NULL,
    prompt_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    completion_tokens INTEGER NOT NULL,
    PRIMARY KEY (day, caller, model)
) WITHOUT ROWID"""
_ADD = """INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (day, caller, model) DO UPDATE SET
        name = coalesce(excluded.name, name),
        requests = requests + excluded.requests,
        prompt_tokens = prompt_tokens + excluded.prompt_tokens,
        cached_tokens = cached_tokens + excluded.cached_tokens,
        completion_tokens = completion_tokens + excluded.completion_tokens"""


class Counts(NamedTuple):
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompt tokens that the cache held."""
    completion_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make(map(sum, zip(self, other, strict=True)))


class Account(NamedTuple):
    day: str
    caller: str
    model: str
    name: str | None


class UsageFile:
    def __init__(self, home: Path) -> None:
        self.path = home / "usage.sqlite3"

    def add(self, rows: Iterable[tuple[Account, Counts]]) -> None:
        with self._transaction() as connection:
            connection.executemany(_ADD, ((*account, *counts) for account, counts in rows))

    def read(self, since: date, until: date) -> list[tuple[Account, Counts]]:
        if not self.path.exists():
            return []
        query, days = "SELECT * FROM usage WHERE day BETWEEN ? AND ?", (str(since), str(until))
        with self._transaction() as connection:
            return [
                (Account(*row[:4]), Counts(*row[4:])) for row in connection.execute(query, days)
            ]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)
            with (
                closing(sqlite3.connect(self.path, isolation_level=None)) as connection,
                connection,
            ):
                connection.execute("BEGIN IMMEDIATE")
                _prepare(connection)
                yield connection
        except (sqlite3.Error, OSError) as error:
            message = f"Cannot use {self.path}: {error}."
            raise Unavailable(message, code="storage_unavailable") from error


def _prepare(connection: sqlite3.Connection) -> None:
    if format_version(connection, VERSION) == 0:
        connection.execute(_SCHEMA)
        connection.execute(f"PRAGMA user_version = {VERSION}")
