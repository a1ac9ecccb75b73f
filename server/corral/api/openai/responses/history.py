"""Conversations that are made of stored responses and references to their items."""

from collections.abc import Sequence

from corral.api.openai.responses.forms import Object
from corral.api.openai.responses.items import Item, Reference, read_item
from corral.api.openai.responses.store import Store, is_reference
from corral.errors import InvalidRequest, NotFound

_WHY_GONE = "It was deleted, has expired, was not stored, or belongs to another API key."


def no_response(response_id: str) -> NotFound:
    message = f"There is no response {response_id[:128]!r}. {_WHY_GONE}"
    return NotFound(message, param="response_id", code="response_not_found")


class History:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def record(self, response: Object, inputs: Sequence[Item]) -> None:
        """A reference stays one, so that its item is stored once and deleted once."""
        await self._store.save(response, [item.listed() for item in inputs])

    async def context(self, previous_id: str | None, inputs: Sequence[Item]) -> list[Item]:
        """All that a reply follows. With any of it gone, the request is refused."""
        items = [*(await self._through(previous_id) if previous_id else ()), *inputs]
        found = await self._store.items({item.id for item in items if isinstance(item, Reference)})
        for at, item in enumerate(items):
            if isinstance(item, Reference):
                if item.id not in found:
                    message = f"There is no item {item.id!r}. {_WHY_GONE}"
                    raise NotFound(message, param="input", code="item_not_found")
                items[at] = read_item(found[item.id])
        return items

    async def inputs(self, response_id: str) -> list[Object]:
        """All that the response followed, as far as it is still stored."""
        if not (chain := await self._store.chain(response_id)):
            raise no_response(response_id)
        items = [item for link in chain[:-1] for item in link.inputs + link.outputs]
        items += chain[-1].inputs
        found = await self._store.items({item["id"] for item in items if is_reference(item)})
        resolved = (found.get(item["id"]) if is_reference(item) else item for item in items)
        return list(filter(None, resolved))

    async def _through(self, response_id: str) -> list[Item]:
        chain = await self._store.chain(response_id)
        if missing := chain[0].previous_id if chain else response_id:
            raise InvalidRequest(
                f"The earlier response {missing!r} is not found. {_WHY_GONE} "
                "Send the whole conversation as input instead.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return [read_item(item) for link in chain for item in link.inputs + link.outputs]
