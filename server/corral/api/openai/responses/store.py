"""Stored responses. Each holds only its own items, and names the response before it."""

import sqlite3
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from corral.api.openai.responses.database import Database
from corral.api.openai.responses.forms import Object

_VISIBLE = "caller = :caller AND stored_at > :oldest"
_decode = msgspec.json.Decoder(Object).decode


class Link(NamedTuple):
    """One response's share of a conversation."""

    previous_id: str | None
    inputs: list[Object]
    outputs: list[Object]


@dataclass(frozen=True)
class Store:
    """The responses that one caller can see."""

    database: Database
    caller: str
    lifetime_seconds: float = 30 * 24 * 3600
    most_bytes: int = 2**30
    """Of all callers' responses together."""

    async def save(self, response: Object, inputs: Sequence[Object]) -> None:
        def work(connection: sqlite3.Connection) -> None:
            connection.execute("DELETE FROM responses WHERE stored_at <= :oldest", self._scope())
            self._make_room(connection)
            self._insert(connection, response, inputs)

        await self.database.write(work)

    async def response(self, response_id: str) -> Object | None:
        def work(connection: sqlite3.Connection) -> Object | None:
            if not (link := self._link(connection, response_id)):
                return None
            found = connection.execute("SELECT body FROM responses WHERE id = ?", (response_id,))
            return _decode(found.fetchone()[0]) | {"output": link.outputs}

        return await self.database.read(work)

    async def chain(self, response_id: str) -> list[Link]:
        """The response and those before it, oldest first, back to the first that is gone."""

        def work(connection: sqlite3.Connection) -> list[Link]:
            links: list[Link] = []
            wanted: str | None = response_id
            while wanted and (link := self._link(connection, wanted)):
                links.append(link)
                wanted = link.previous_id
            return links[::-1]

        return await self.database.read(work)

    async def items(self, ids: Collection[str]) -> dict[str, Object]:
        """Those that are stored. Clients may reuse an id, and then the newest counts."""
        query = f"""SELECT items.body FROM items JOIN responses ON key = response
            WHERE items.id = :id AND {_VISIBLE} ORDER BY response DESC LIMIT 1"""

        def work(connection: sqlite3.Connection) -> dict[str, Object]:
            rows = {id_: connection.execute(query, self._scope(id=id_)).fetchone() for id_ in ids}
            return {id_: _decode(row[0]) for id_, row in rows.items() if row}

        return await self.database.read(work) if ids else {}

    async def delete(self, response_id: str) -> bool:
        query = f"DELETE FROM responses WHERE id = :id AND {_VISIBLE}"
        scope = self._scope(id=response_id)
        deleted = await self.database.write(lambda db: db.execute(query, scope).rowcount > 0)
        if deleted:
            await self.database.scrub()
        return deleted

    def _scope(self, **more: str) -> Object:
        return {"caller": self.caller, "oldest": time.time() - self.lifetime_seconds, **more}

    def _link(self, connection: sqlite3.Connection, response_id: str) -> Link | None:
        query = f"SELECT key, previous_id, inputs FROM responses WHERE id = :id AND {_VISIBLE}"
        if not (row := connection.execute(query, self._scope(id=response_id)).fetchone()):
            return None
        key, previous_id, inputs = row
        query = "SELECT body FROM items WHERE response = ? ORDER BY position"
        items = [_decode(body) for (body,) in connection.execute(query, (key,))]
        return Link(previous_id, items[:inputs], items[inputs:])

    def _insert(
        self, connection: sqlite3.Connection, response: Object, inputs: Sequence[Object]
    ) -> None:
        body = msgspec.json.encode(response | {"output": []})
        previous_id = response["previous_response_id"] or None
        key = connection.execute(
            "INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (response["id"], self.caller, previous_id, time.time(), len(inputs), body),
        ).lastrowid
        connection.executemany(
            "INSERT INTO items VALUES (?, ?, ?, ?)",
            (
                (key, at, None if is_reference(item) else item["id"], msgspec.json.encode(item))
                for at, item in enumerate([*inputs, *response["output"]])
            ),
        )

    def _make_room(self, connection: sqlite3.Connection) -> None:
        used = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        drop_oldest = "DELETE FROM responses WHERE key = (SELECT min(key) FROM responses)"
        while connection.execute(used).fetchone()[0] > self.most_bytes:
            if not connection.execute(drop_oldest).rowcount:
                return


def is_reference(item: Object) -> bool:
    return bool(item["type"] == "item_reference")
