"""Stored responses. Each holds only its own items, and names the response before it."""

import itertools
import sqlite3
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec

from corral.api.openai.responses.database import Database
from corral.api.openai.responses.forms import Object
from corral.config.settings import Settings
from corral.service import RequestContext

_VISIBLE = "caller = :caller AND stored_at > :oldest"
_ENTRY = "responses.id, position, length(items.body), items.id IS NULL"
_ITEMS = "items JOIN responses ON key = response"
_WITHOUT_LOGPROBS = """CASE WHEN position < inputs THEN items.body
    ELSE CAST(json_remove(CAST(items.body AS TEXT), '$.content[0].logprobs') AS BLOB) END"""
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Entry(NamedTuple):
    """Where an item is stored. Its size is known before it is read."""

    response_id: str
    position: int
    size: int
    is_reference: bool
    id: str


class Chain(NamedTuple):
    """A response's items and those of the responses before it, oldest first."""

    entries: list[Entry]
    outputs: int
    """How many entries at the end are the response's own output."""
    missing: str | None
    """The id of the deleted or expired response at which the chain breaks off, if any."""
    too_long: bool = False


@dataclass(frozen=True)
class Store:
    """The responses that one caller can see."""

    database: Database
    context: RequestContext
    lifetime_seconds: float = 30 * 24 * 3600
    most_bytes: int = 2**30
    """The limit on all callers' responses together."""
    lifetime_is_set: bool = False
    """Whether the operator chose the lifetime. A default erases nothing that another has kept."""

    @classmethod
    def of(cls, database: Database, context: RequestContext, settings: Settings) -> Self:
        is_set = "keep_responses" in settings.model_fields_set
        return cls(database, context, settings.keep_responses, lifetime_is_set=is_set)

    async def save(self, response: Object, inputs: Iterable[Object]) -> None:
        body, rows = await self.context.offload(_encoded, response, inputs)

        def work(connection: sqlite3.Connection) -> None:
            self._delete_expired(connection)
            caller, previous_id = self.context.caller, response["previous_response_id"] or None
            input_count = len(rows) - len(response["output"])
            key = connection.execute(
                "INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                (response["id"], caller, previous_id, time.time(), input_count, body),
            ).lastrowid
            numbered = ((key, position, *row) for position, row in enumerate(rows))
            connection.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", numbered)
            self._make_room(connection, key)

        await self.database.write(self.context, work)

    async def size(self, response_id: str) -> int | None:
        """The size in bytes of what `response` would return, or None if that is nothing."""
        query = f"""SELECT length(body) + (SELECT coalesce(sum(length(body)), 0) FROM items
                WHERE response = key AND position >= inputs)
            FROM responses WHERE id = :id AND {_VISIBLE}"""
        scope = self._scope(id=response_id)
        row = await self.database.read(self.context, lambda db: db.execute(query, scope).fetchone())
        return row[0] if row else None

    async def response(self, response_id: str) -> Object | None:
        """The response, with its fields left as JSON text."""

        def work(connection: sqlite3.Connection) -> Object | None:
            query = f"SELECT key, inputs, body FROM responses WHERE id = :id AND {_VISIBLE}"
            if not (row := connection.execute(query, self._scope(id=response_id)).fetchone()):
                return None
            query = "SELECT body FROM items WHERE response = ? AND position >= ? ORDER BY position"
            output = [msgspec.Raw(body) for (body,) in connection.execute(query, row[:2])]
            return _decode_fields(row[2]) | {"output": output}

        return await self.database.read(self.context, work)

    async def chain(self, response_id: str, most: int) -> Chain:
        """Walk back to the first response that is gone, or until there are `most` items."""
        link = f"SELECT key, previous_id, inputs FROM responses WHERE id = :id AND {_VISIBLE}"
        items = f"""SELECT {_ENTRY},
            coalesce(items.id, json_extract(CAST(items.body AS TEXT), '$.id'))
            FROM {_ITEMS} WHERE key = ? ORDER BY position DESC LIMIT ?"""

        def work(connection: sqlite3.Connection) -> Chain:
            entries: list[Entry] = []
            wanted, outputs, links = response_id, 0, 0
            while wanted and (row := connection.execute(link, self._scope(id=wanted)).fetchone()):
                key, wanted, inputs = row
                entries += map(
                    Entry._make, connection.execute(items, (key, most + 1 - len(entries)))
                )
                if (links := links + 1) == 1:
                    outputs = sum(entry.position >= inputs for entry in entries)
                if max(len(entries), links) > most:
                    return Chain(entries[:most][::-1], outputs, None, too_long=True)
            return Chain(entries[::-1], outputs, wanted)

        return await self.database.read(self.context, work)

    async def find(self, ids: Collection[str]) -> dict[str, Entry]:
        """The items that are stored. Clients may reuse an id, and then the newest counts."""
        query = f"""SELECT {_ENTRY}, items.id FROM {_ITEMS}
            WHERE items.id = :id AND {_VISIBLE} ORDER BY response DESC LIMIT 1"""

        def work(connection: sqlite3.Connection) -> dict[str, Entry]:
            rows = {id_: connection.execute(query, self._scope(id=id_)).fetchone() for id_ in ids}
            return {id_: Entry._make(row) for id_, row in rows.items() if row}

        return await self.database.read(self.context, work) if ids else {}

    async def read(self, entries: Collection[Entry], *, logprobs: bool) -> dict[Entry, bytes]:
        """Each item's JSON, less any that has gone since it was found."""
        query = f"""SELECT {"items.body" if logprobs else _WITHOUT_LOGPROBS} FROM {_ITEMS}
            WHERE responses.id = :id AND position = :position AND {_VISIBLE}"""

        def work(connection: sqlite3.Connection) -> dict[Entry, bytes]:
            scopes = ((e, self._scope(id=e.response_id, position=e.position)) for e in set(entries))
            rows = {entry: connection.execute(query, scope).fetchone() for entry, scope in scopes}
            return {entry: row[0] for entry, row in rows.items() if row}

        return await self.database.read(self.context, work) if entries else {}

    async def delete(self, response_id: str) -> bool:
        query = f"DELETE FROM responses WHERE id = :id AND {_VISIBLE}"
        scope = self._scope(id=response_id)
        deleted = await self.database.write(
            self.context, lambda db: db.execute(query, scope).rowcount > 0
        )
        if deleted:
            await self.database.scrub(self.context)
        return deleted

    async def erase_expired(self) -> None:
        """This covers every caller's responses."""
        if await self.database.write(self.context, self._delete_expired):
            await self.database.scrub(self.context)

    def _delete_expired(self, connection: sqlite3.Connection) -> int:
        if self.lifetime_is_set:
            connection.execute("REPLACE INTO lifetime VALUES (1, ?)", (self.lifetime_seconds,))
        query = """DELETE FROM responses
            WHERE stored_at <= ? - max(?, (SELECT total(seconds) FROM lifetime))"""
        return connection.execute(query, (time.time(), self.lifetime_seconds)).rowcount

    def _scope(self, **more: object) -> Object:
        return {
            "caller": self.context.caller,
            "oldest": time.time() - self.lifetime_seconds,
            **more,
        }

    def _make_room(self, connection: sqlite3.Connection, newest: int | None) -> None:
        """The caller who holds the most loses its oldest, so no key can crowd out a smaller one."""
        used = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        drop = """DELETE FROM responses WHERE key != ? AND key = (SELECT min(key) FROM responses
            WHERE caller = (SELECT caller FROM holdings ORDER BY bytes DESC LIMIT 1))"""
        while connection.execute(used).fetchone()[0] > self.most_bytes:
            if not connection.execute(drop, (newest,)).rowcount:
                return


def _encoded(
    response: Object, inputs: Iterable[Object]
) -> tuple[bytes, list[tuple[str | None, bytes]]]:
    """The response without its output, and each item with its id, which a reference lacks."""
    items = itertools.chain(inputs, response["output"])
    rows = [
        (None if item["type"] == "item_reference" else item["id"], msgspec.json.encode(item))
        for item in items
    ]
    return msgspec.json.encode(response | {"output": []}), rows
