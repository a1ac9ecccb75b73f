"""An unfinished batch's requests, their order, and the results so far.

A line has one row, and its result takes the place of its request in the same transaction that
counts it. So whenever a server is killed, each line is either answered once or still to be run.
"""

import json
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from corral.api.openai.batches.database import Database
from corral.api.openai.batches.lines import BadLine, Line, Request, read_requests
from corral.api.openai.batches.results import Answer, Progress, answered, refused
from corral.api.openai.batches.shapes import BatchError
from corral.errors import CorralError, InvalidRequest

_SCHEMA = (
    """CREATE TABLE lines (
        number INTEGER PRIMARY KEY,
        custom_id TEXT UNIQUE,  -- null if the line is not a request
        model TEXT,
        failed INTEGER,  -- null until it has a result
        text BLOB NOT NULL  -- the request's body, and later its line in the output or error file
    )""",
    """CREATE TABLE unsorted (prefix BLOB, number INTEGER, PRIMARY KEY (prefix, number))
        WITHOUT ROWID""",
    "CREATE TABLE queue (position INTEGER PRIMARY KEY, number INTEGER NOT NULL)",
    "CREATE TABLE progress (body TEXT NOT NULL)  -- it has no row until the queue is complete",
)
_LINES_TO_READ, _BYTES_TO_READ = 5000, 2**24
"""A file is read in steps of this much, between which its job can be stopped."""
_PAGE_LINES, _PAGE_BYTES = 256, 2**20
_MOST_ERRORS = 100


class Journal:
    """Only the server that holds the batch's lock may open it."""

    def __init__(self, path: Path) -> None:
        self._database = Database(path, _SCHEMA)
        self.close = self._database.close

    async def progress(self) -> Progress | None:
        """None until `fill` has finished."""
        return await self._database.read(_progress)

    async def fill(self, source: Path, endpoint: str) -> Progress:
        """Read a file's lines, and queue them in the order that shares the most prefixes."""
        requests = read_requests(source)
        await self._database.write(_clear)
        while await self._database.write(lambda db: _add_some(db, requests, endpoint)):
            pass
        return await self._database.write(_sort)

    async def unanswered(self) -> AsyncIterator[Line]:
        query = """SELECT position, number, custom_id, model, text FROM queue CROSS JOIN lines
            USING (number) WHERE position > ? AND failed IS NULL ORDER BY position"""
        position = 0

        def read_page(db: sqlite3.Connection) -> list[Line]:
            nonlocal position
            page, size, rows = [], 0, db.execute(query, [position])
            for position, *columns in rows:  # noqa: B007 (The next page begins there.)
                page.append(line := Line(*columns))
                if len(page) == _PAGE_LINES or (size := size + len(line.body)) > _PAGE_BYTES:
                    break
            rows.close()
            return page

        while page := await self._database.read(read_page):
            for line in page:
                yield line

    async def record(self, answers: Sequence[tuple[Line, Answer]]) -> Progress:
        """A line that has a result keeps it, so this may be repeated."""
        update = "UPDATE lines SET failed = ?, text = ? WHERE number = ? AND failed IS NULL"

        def work(db: sqlite3.Connection) -> Progress:
            progress = _progress(db)
            assert progress
            for line, answer in answers:
                row = answer.status_code != 200, answered(line, answer), line.number
                if db.execute(update, row).rowcount:
                    progress.add(answer)
            if answers:
                db.execute("UPDATE progress SET body = ?", [progress.model_dump_json()])
            return progress

        return await self._database.write(work)

    async def first_errors(self) -> list[BatchError]:
        """Why lines were refused, before any has been run."""
        query = f"SELECT text FROM lines WHERE failed ORDER BY number LIMIT {_MOST_ERRORS}"
        rows = await self._database.read(lambda db: db.execute(query).fetchall())
        return [BatchError(**json.loads(text)["error"]) for (text,) in rows]

    async def export(self, target: BinaryIO, *, errors: bool, unanswered: CorralError) -> None:
        """Write the successes or the errors, in the order of the input."""
        query = "SELECT number, custom_id, failed, text FROM lines WHERE (failed IS NOT 0) = ?"

        def work(db: sqlite3.Connection) -> None:
            for number, custom_id, failed, text in db.execute(f"{query} ORDER BY number", [errors]):
                has_result = failed is not None
                target.write(
                    text if has_result else refused(BadLine(number, custom_id, unanswered))
                )

        await self._database.read(work)


def _progress(db: sqlite3.Connection) -> Progress | None:
    row = db.execute("SELECT body FROM progress").fetchone()
    return Progress.model_validate_json(row[0]) if row else None


def _clear(db: sqlite3.Connection) -> None:
    db.execute("DELETE FROM lines")
    db.execute("DELETE FROM unsorted")


def _add_some(db: sqlite3.Connection, requests: Iterator[Request | BadLine], endpoint: str) -> bool:
    """Returns whether there may be more."""
    size = 0
    for count, request in enumerate(requests, 1):
        if isinstance(request, Request) and (error := _conflict(db, request, endpoint)):
            request = BadLine(request.line.number, request.line.custom_id, error)
        if isinstance(request, BadLine):
            row = request.number, refused(request)
            db.execute("INSERT INTO lines VALUES (?, NULL, NULL, 1, ?)", row)
        else:
            db.execute("INSERT INTO lines VALUES (?, ?, ?, NULL, ?)", request.line)
            db.execute("INSERT INTO unsorted VALUES (?, ?)", (request.prefix, request.line.number))
            size += len(request.line.body)
        if count == _LINES_TO_READ or size > _BYTES_TO_READ:
            return True
    return False


def _conflict(db: sqlite3.Connection, request: Request, endpoint: str) -> InvalidRequest | None:
    if request.url not in (None, endpoint):
        message = f"Its url is not the batch's endpoint, {endpoint}."
        return InvalidRequest(message, param="url", code="mismatched_url")
    query = "SELECT number FROM lines WHERE custom_id = ?"
    if earlier := db.execute(query, [request.line.custom_id]).fetchone():
        message = f"Line {earlier[0]} has the same custom_id."
        return InvalidRequest(message, param="custom_id", code="duplicate_custom_id")
    return None


def _sort(db: sqlite3.Connection) -> Progress:
    db.execute("INSERT INTO queue (number) SELECT number FROM unsorted ORDER BY prefix, number")
    db.execute("DELETE FROM unsorted")
    progress, counting = Progress(), "SELECT count(*), count(failed) FROM lines"
    progress.counts.total, progress.counts.failed = db.execute(counting).fetchone()
    db.execute("INSERT INTO progress VALUES (?)", [progress.model_dump_json()])
    return progress
