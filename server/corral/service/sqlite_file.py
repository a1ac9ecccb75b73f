"""A private SQLite file with a versioned format, which several servers may share."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

from corral.service.storage_errors import storage_errors

T = TypeVar("T")
Work: TypeAlias = Callable[[sqlite3.Connection], T]


class Format(NamedTuple):
    contents: str
    """What the file holds, as an error names it."""
    version: int
    schema: Sequence[str]
    lock_seconds: float = 10
    set_up: Work[None] = lambda _: None
    """It runs on each new connection, once the tables exist."""
    logs_failures: bool = True


class SqliteFile:
    """It is opened at its first use, and again after a failure. Only one thread may use it."""

    def __init__(self, path: Path, file_format: Format) -> None:
        self.path = path
        self._format = file_format
        self._connection: sqlite3.Connection | None = None

    def read(self, work: Work[T]) -> T:
        with self.connected() as connection, transaction(connection, "DEFERRED"):
            self._version(connection)  # A newer server may upgrade the file at any time.
            return work(connection)

    def write(self, work: Work[T]) -> T:
        with self.connected() as connection, transaction(connection):
            self._version(connection)
            return work(connection)

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        logged_as = self.path if self._format.logs_failures else None
        with storage_errors(self._format.contents, logged_as):
            try:
                yield self._connection or self._open()
            except (sqlite3.Error, OSError):
                self.close()
                raise

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)  # SQLite gives its side files the same mode.
        self._connection = connection = sqlite3.connect(
            self.path, timeout=self._format.lock_seconds, isolation_level=None
        )
        if not self._version(connection):
            self._create_tables(connection)
        self._format.set_up(connection)
        return connection

    def _create_tables(self, connection: sqlite3.Connection) -> None:
        with transaction(connection):
            if not self._version(connection):  # Another server may have been quicker.
                for statement in self._format.schema:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {self._format.version}")

    def _version(self, connection: sqlite3.Connection) -> int:
        """It is 0 for a new file. Raises for a format that a later release has written."""
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > (newest := self._format.version):
            raise sqlite3.DatabaseError(
                f"a newer corral wrote the file, in format {version}, and this one reads {newest}"
            )
        return version


@contextmanager
def transaction(connection: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    with connection:
        connection.execute(f"BEGIN {kind}")
        yield
