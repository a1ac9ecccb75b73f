"""Which files and batches there are, and whose. Servers that share a home folder share this."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from corral.api.openai.batches.database import Database
from corral.api.openai.batches.shapes import Batch, File, new_id, now
from corral.errors import InvalidRequest, NotFound

LIFETIME_SECONDS = 30 * 24 * 3600
"""The longest that a file is kept, or a batch after it has ended."""
MOST_FILES, MOST_STORED_BYTES, MOST_UNFINISHED = 10_000, 20 * 2**30, 1000
"""The limits for one key."""

_ORPHAN_SECONDS = 3600
"""A file that is not in the catalog, and that nothing has written to for this long, is litter."""
_SCHEMA = (
    """CREATE TABLE files (
        id TEXT PRIMARY KEY,
        caller TEXT NOT NULL,
        bytes INTEGER NOT NULL,
        created_at INTEGER NOT NULL,
        expires_at INTEGER NOT NULL,  -- 0 once it is deleted, while a batch still needs it
        filename TEXT NOT NULL,
        purpose TEXT NOT NULL
    )""",
    "CREATE INDEX files_by_caller ON files (caller, id)",
    """CREATE TABLE batches (
        id TEXT PRIMARY KEY,
        caller TEXT NOT NULL,
        address TEXT NOT NULL,  -- of the server that took it
        models TEXT NOT NULL,  -- a hash of that server's models
        output_seconds INTEGER NOT NULL,  -- how long its results are kept
        input_file_id TEXT NOT NULL,
        ended_at INTEGER,
        body TEXT NOT NULL  -- the JSON that clients get
    )""",
    "CREATE INDEX batches_by_caller ON batches (caller, id)",
    "CREATE INDEX batches_by_end ON batches (ended_at)",
)
_NEEDED = "(SELECT input_file_id FROM batches WHERE ended_at IS NULL)"
_ADD_FILE = """INSERT INTO files
    VALUES (:id, :caller, :bytes, :created_at, :expires_at, :filename, :purpose)"""


class Entry(NamedTuple):
    """A batch, and what only the server knows of it."""

    batch: Batch
    caller: str
    address: str
    models: str
    output_seconds: int


class UnfinishedFile(NamedTuple):
    """The content of a file that is not in the catalog yet."""

    id: str
    created_at: int
    content: BinaryIO

    def finish(
        self, filename: str, purpose: Literal["batch", "batch_output"], seconds: int
    ) -> File:
        self.content.flush()
        os.fsync(self.content)
        return File(
            id=self.id,
            bytes=self.content.tell(),
            created_at=self.created_at,
            expires_at=self.created_at + seconds,
            filename=filename,
            purpose=purpose,
        )


class Catalog:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder / "catalog.sqlite3", _SCHEMA)

    def path_of(self, file_id: str) -> Path:
        return self.folder / "files" / file_id

    @contextmanager
    def new_file(self) -> Iterator[UnfinishedFile]:
        """The content is removed if the block fails."""
        path = self.path_of(new_id("file-"))
        path.parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        try:
            with path.open("wb") as content:
                yield UnfinishedFile(path.name, now(), content)
        except BaseException:
            path.unlink()
            raise

    async def check_room(self, caller: str, size: int) -> None:
        await self.database.read(lambda db: _check_room(db, caller, size))

    async def add_file(self, caller: str, file: File) -> None:
        def work(db: sqlite3.Connection) -> None:
            _check_room(db, caller, file.bytes)
            db.execute(_ADD_FILE, {"caller": caller, **dict(file)})

        await self.database.write(work)

    async def file(self, caller: str, file_id: str) -> File:
        return await self.database.read(lambda db: _file(db, caller, file_id))

    async def files(
        self, caller: str, purpose: str | None, after: str | None, most: int, *, newest_first: bool
    ) -> list[File]:
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        query = f"""SELECT * FROM files WHERE caller = :caller AND expires_at > :now
            AND (:purpose IS NULL OR purpose = :purpose) AND (:after IS NULL OR id {beyond} :after)
            ORDER BY id {order} LIMIT :most"""
        values = {"caller": caller, "now": now(), "purpose": purpose, "after": after, "most": most}
        return await self.database.read(lambda db: [File(**r) for r in db.execute(query, values)])

    async def delete_file(self, caller: str, file_id: str) -> None:
        def work(db: sqlite3.Connection) -> None:
            _file(db, caller, file_id)
            # The content goes first, since on a full disk that makes room for the transaction.
            if not db.execute(f"SELECT ? IN {_NEEDED}", [file_id]).fetchone()[0]:
                self.path_of(file_id).unlink(missing_ok=True)
            db.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])
            self._drop_expired(db)

        await self.database.write(work)

    async def add_batch(self, entry: Entry) -> None:
        batch, caller = entry.batch, entry.caller

        def work(db: sqlite3.Connection) -> None:
            if _file(db, caller, batch.input_file_id, "input_file_id").purpose != "batch":
                message = "That file holds results. Upload requests, with the purpose 'batch'."
                raise InvalidRequest(message, param="input_file_id")
            _check_room(db, caller, 0)
            unfinished = "SELECT count(*) FROM batches WHERE caller = ? AND ended_at IS NULL"
            if db.execute(unfinished, [caller]).fetchone()[0] >= MOST_UNFINISHED:
                message = f"This key has {MOST_UNFINISHED} unfinished batches, which is the limit."
                raise InvalidRequest(message, code="too_many_batches")
            row = batch.id, *entry[1:], batch.input_file_id, batch.model_dump_json()
            db.execute("INSERT INTO batches VALUES (?, ?, ?, ?, ?, ?, NULL, ?)", row)

        await self.database.write(work)

    async def batch(self, caller: str, batch_id: str) -> Batch:
        return await self.database.read(lambda db: _batch(db, caller, batch_id))

    async def caller_of(self, batch_id: str) -> str:
        if not (entries := await self._entries("id = :id", {"id": batch_id})):
            raise _no_batch(batch_id)
        return entries[0].caller

    async def batches(self, caller: str | None, after: str | None, most: int) -> list[Entry]:
        """The newest come first. A `caller` of None stands for every key."""
        return await self._entries(
            """(:caller IS NULL OR caller = :caller) AND (:after IS NULL OR id < :after)
            ORDER BY id DESC LIMIT :most""",
            {"caller": caller, "after": after, "most": most},
        )

    async def unfinished(self) -> list[Entry]:
        return await self._entries("ended_at IS NULL ORDER BY id", {})

    async def change(
        self,
        caller: str,
        batch_id: str,
        change: Callable[[Batch], None],
        new_files: Sequence[File] = (),
    ) -> Batch:
        """Apply `change` to the batch as it is now, since another server may have cancelled it."""

        def work(db: sqlite3.Connection) -> Batch:
            change(batch := _batch(db, caller, batch_id))
            db.execute(
                "UPDATE batches SET ended_at = :end, body = :body WHERE id = :id AND body != :body",
                {"id": batch_id, "end": batch.ended_at, "body": batch.model_dump_json()},
            )
            db.executemany(_ADD_FILE, [{"caller": caller, **dict(file)} for file in new_files])
            return batch

        return await self.database.write(work)

    async def sweep(self) -> None:
        """Remove what has expired, and what a killed server left half written."""

        def work(db: sqlite3.Connection) -> None:
            self._drop_expired(db)
            known = {file_id for (file_id,) in db.execute("SELECT id FROM files")}
            for path in self.folder.glob("files/*"):
                with suppress(FileNotFoundError):
                    if path.name not in known and path.stat().st_mtime < now() - _ORPHAN_SECONDS:
                        path.unlink()

        await self.database.write(work)

    def _drop_expired(self, db: sqlite3.Connection) -> None:
        db.execute("PRAGMA secure_delete = ON")  # Names and metadata are their clients' text.
        expired = f"FROM files WHERE expires_at <= ? AND id NOT IN {_NEEDED}"
        for (file_id,) in db.execute(f"SELECT id {expired}", [moment := now()]):
            self.path_of(file_id).unlink(missing_ok=True)
        db.execute(f"DELETE {expired}", [moment])
        db.execute("DELETE FROM batches WHERE ended_at <= ?", [moment - LIFETIME_SECONDS])

    async def _entries(self, condition: str, values: dict[str, object]) -> list[Entry]:
        columns = ", ".join(Entry._fields[1:])

        def work(db: sqlite3.Connection) -> list[Entry]:
            rows = db.execute(f"SELECT body, {columns} FROM batches WHERE {condition}", values)
            return [Entry(Batch.model_validate_json(body), *rest) for body, *rest in rows]

        return await self.database.read(work)


def _file(db: sqlite3.Connection, caller: str, file_id: str, param: str = "file_id") -> File:
    query = "SELECT * FROM files WHERE id = ? AND caller = ? AND expires_at > ?"
    if not (row := db.execute(query, (file_id, caller, now())).fetchone()):
        raise NotFound(f"There is no file '{file_id[:64]}'. It may have expired.", param=param)
    return File(**row)


def _batch(db: sqlite3.Connection, caller: str, batch_id: str) -> Batch:
    query = "SELECT body FROM batches WHERE id = ? AND caller = ?"
    if not (row := db.execute(query, (batch_id, caller)).fetchone()):
        raise _no_batch(batch_id)
    return Batch.model_validate_json(row[0])


def _no_batch(batch_id: str) -> NotFound:
    return NotFound(f"There is no batch '{batch_id[:64]}'.", param="batch_id")


def _check_room(db: sqlite3.Connection, caller: str, size: int) -> None:
    query = f"""SELECT count(*), total(bytes) FROM files
        WHERE caller = ? AND (expires_at > ? OR id IN {_NEEDED})"""
    count, stored = db.execute(query, (caller, now())).fetchone()
    if count + bool(size) > MOST_FILES or stored + size > MOST_STORED_BYTES:
        raise InvalidRequest(
            f"This key has {count:,} files of {stored / 2**30:.1f} GiB in all, and the limits are "
            f"{MOST_FILES:,} and {MOST_STORED_BYTES >> 30} GiB. Delete some first.",
            code="storage_limit_exceeded",
        )
