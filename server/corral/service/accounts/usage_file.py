"""The SQLite file of token counts. Servers that share it add to each other's."""

from collections.abc import Iterable
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import NamedTuple

from corral.service.sqlite_file import Format, SqliteFile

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
_FORMAT = Format("usage counts", VERSION, [_SCHEMA], logs_failures=False)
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


class UsageKey(NamedTuple):
    day: str
    caller: str
    model: str
    name: str | None


class UsageFile:
    def __init__(self, home: Path) -> None:
        self.path = home / "usage.sqlite3"

    def add(self, rows: Iterable[tuple[UsageKey, Counts]]) -> None:
        values = [(*account, *counts) for account, counts in rows]
        with self._opened() as file:
            file.write(lambda connection: connection.executemany(_ADD, values))

    def read(self, since: date, until: date) -> list[tuple[UsageKey, Counts]]:
        if not self.path.exists():
            return []
        query, days = "SELECT * FROM usage WHERE day BETWEEN ? AND ?", (str(since), str(until))
        with self._opened() as file:
            rows = file.read(lambda connection: connection.execute(query, days).fetchall())
        return [(UsageKey(*row[:4]), Counts(*row[4:])) for row in rows]

    def _opened(self) -> closing[SqliteFile]:
        """Each use has a connection of its own, since it may come on any thread."""
        return closing(SqliteFile(self.path, _FORMAT))
