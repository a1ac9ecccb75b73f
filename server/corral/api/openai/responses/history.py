"""Conversations that are made of stored responses and references to their items."""

from collections.abc import Mapping, Sequence

import msgspec

from corral.api.core.parsing import measure
from corral.api.core.requests.chat import MOST_MESSAGES
from corral.api.openai.responses.forms import Object
from corral.api.openai.responses.items import Item, Reference, read_item
from corral.api.openai.responses.store import Chain, Entry, Store
from corral.errors import InvalidRequest, NotFound
from corral.service.memory import BODY_COPIES

_WHY_GONE = "It was deleted, has expired, was not stored, or belongs to another API key."
_MOST_LISTED = 2 * MOST_MESSAGES
"""A response may follow the most items that are allowed, and its own output comes after those."""
_ENTRY_BYTES = 2**9
_FEW_ENTRIES = 2**8


def _no_response(response_id: str) -> NotFound:
    message = f"There is no response {response_id[:128]!r}. {_WHY_GONE}"
    return NotFound(message, param="response_id", code="response_not_found")


class History:
    """One request's reads of the store, each of which reserves its memory first."""

    def __init__(self, store: Store) -> None:
        self.context = store.context
        self.keeps_responses = store.lifetime_seconds > 0
        self._store = store
        self._memory = store.context.memory

    async def record(self, response: Object, inputs: Sequence[Item]) -> None:
        """References are stored as references, so that an item is stored once and deleted once."""
        await self._store.save(response, (item.listed() for item in inputs))

    async def response(self, response_id: str) -> Object:
        if size := await self._store.size(response_id):
            await self._memory.reserve("stored response", 2 * size)
            if response := await self._store.response(response_id):
                return response
        raise _no_response(response_id)

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(response_id):
            raise _no_response(response_id)

    async def before_reply(self, previous_id: str | None, inputs: Sequence[Item]) -> list[Item]:
        """All the items that a reply follows. If any is gone, the request is refused."""
        earlier = await self._through(previous_id, len(inputs)) if previous_id else []
        wanted = [entry.id for entry in earlier if entry.is_reference]
        wanted += [item.id for item in inputs if isinstance(item, Reference)]
        if not (earlier or wanted):
            return list(inputs)
        found = await self._store.find(set(wanted))
        if gone := [id_ for id_ in wanted if id_ not in found]:
            raise _no_item(gone[0])
        items: list[Entry | Item] = [found[e.id] if e.is_reference else e for e in earlier]
        items += [found[item.id] if isinstance(item, Reference) else item for item in inputs]
        stored = await self._load([item for item in items if isinstance(item, Entry)])
        return [stored[item] if isinstance(item, Entry) else item for item in items]

    async def inputs(self, response_id: str) -> list[Entry]:
        """All the items that the response followed, as far as they are still stored."""
        chain = await self._chain(response_id, _MOST_LISTED)
        if chain.missing == response_id:
            raise _no_response(response_id)
        entries = chain.entries[: len(chain.entries) - chain.outputs]
        found = await self._store.find({entry.id for entry in entries if entry.is_reference})
        return list(filter(None, (found.get(e.id) if e.is_reference else e for e in entries)))

    async def as_stored(self, entries: Sequence[Entry]) -> list[msgspec.Raw]:
        await self._memory.reserve("stored items", 2 * sum(entry.size for entry in entries))
        texts = await self._store.read(entries, logprobs=True)
        return [msgspec.Raw(texts[entry]) for entry in entries if entry in texts]

    async def _through(self, response_id: str, later: int) -> list[Entry]:
        chain = await self._chain(response_id, MOST_MESSAGES - later)
        if chain.too_long:
            raise InvalidRequest(
                f"With the earlier responses, the conversation has over {MOST_MESSAGES} items. "
                "Send the part of it that matters as input instead.",
                param="previous_response_id",
                code="context_length_exceeded",
            )
        if chain.missing:
            raise InvalidRequest(
                f"The earlier response {chain.missing!r} is not found. {_WHY_GONE} "
                "Send the whole conversation as input instead.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return chain.entries

    async def _chain(self, response_id: str, most: int) -> Chain:
        """Most chains are short, and need not wait for the memory that the longest would take."""
        for limit in sorted({min(_FEW_ENTRIES, most), most}):
            await self._memory.reserve("list of items", _ENTRY_BYTES * limit)
            if not (chain := await self._store.chain(response_id, limit)).too_long:
                break
        await self._memory.reserve("list of items", _ENTRY_BYTES * len(chain.entries))
        return chain

    async def _load(self, entries: Sequence[Entry]) -> dict[Entry, Item]:
        """An item counts each time that it is named, since the prompt holds it that often."""
        await self._memory.reserve(
            "stored items", BODY_COPIES * sum(entry.size for entry in entries)
        )
        texts = await self._store.read(entries, logprobs=False)
        if gone := [entry for entry in entries if entry not in texts]:
            raise _no_item(gone[0].id)
        sizes = await self.context.offload(_sizes_when_parsed, texts)
        await self._memory.reserve("stored items", sum(sizes[entry] for entry in entries))
        return await self.context.offload(_parsed, texts)


def _sizes_when_parsed(texts: Mapping[Entry, bytes]) -> dict[Entry, int]:
    return {entry: measure(text).memory for entry, text in texts.items()}


def _parsed(texts: Mapping[Entry, bytes]) -> dict[Entry, Item]:
    return {entry: read_item(msgspec.json.decode(text)) for entry, text in texts.items()}


def _no_item(item_id: str) -> NotFound:
    message = f"There is no item {item_id!r}. {_WHY_GONE}"
    return NotFound(message, param="input", code="item_not_found")
