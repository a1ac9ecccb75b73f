"""From a conversation to a prompt that its model can take, within its key's memory."""

import sys
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.template.chat_template import RenderedChat
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.models import Pool
from corral.protocol import Ability, Media
from corral.renderer.client import Requester, Template
from corral.service.context import VISIT
from corral.service.downloads import Downloads
from corral.service.history import media_in, without
from corral.service.memory import FREE_BYTES
from corral.service.threads import LARGE_BYTES, aside_if_large, run_in_thread
from corral.text.limits import check_text

T = TypeVar("T")

_SENSES: dict[str, Ability] = {"image": "see", "audio": "hear"}
_MOST_DAMAGED = 16
"""The worker names one damaged file at a time, and each costs another rendering."""


def requester() -> Requester:
    visit = VISIT.get()
    return Requester(visit.caller, visit.cache_scope, visit.body_bytes > LARGE_BYTES, run_in_thread)


async def choose_for(pool: Pool, name: str | None, conversation: Conversation) -> ServedModel:
    """A model must take the newest media. With no name, one that takes them all is preferred."""
    new, earlier = media_in(conversation)
    if earlier and not name:
        with suppress(InvalidRequest):
            return await pool.choose(None, "chat", *_senses_for(new + earlier))
    return await pool.choose(name, "chat", *_senses_for(new))


async def within_senses(model: ServedModel, conversation: Conversation) -> Conversation:
    _, earlier = media_in(conversation)
    beyond = [each for each in earlier if _SENSES[each.kind] not in model.facts.abilities]
    return await _without(conversation, beyond, "this model cannot take one")


async def with_usable_media(
    model: ServedModel,
    conversation: Conversation,
    hosts: Collection[str],
    use: Callable[[Conversation], Awaitable[T]],
) -> T:
    """Calls `use` on the conversation, less the earlier media that prove to be of no use."""
    if not any(message.media for message in conversation.messages):
        return await use(conversation)
    conversation = await _fetched(await within_senses(model, conversation), hosts)
    for _ in range(_MOST_DAMAGED):
        try:
            return await use(conversation)
        except InvalidRequest as error:
            _, earlier = media_in(conversation)
            fault = error.param, error.code
            damaged = [each for each in earlier if fault == (each.param, f"invalid_{each.kind}")]
            if not damaged:
                raise
        conversation = await _without(conversation, damaged, "its file cannot be read")
    return await use(conversation)


async def rendered(
    template: Template, conversation: Conversation, output: OutputFormat | None = None, n: int = 1
) -> RenderedChat:
    """A prompt can be much longer than its request, and only rendering tells by how much."""
    # A range stands in for all of the texts, which joining would copy.
    check_text(range(sum([len(each.content) for each in conversation.messages])), "messages")
    memory, turn = VISIT.get().memory, await template.render(conversation, output, requester())
    for warning in turn.warnings:
        VISIT.get().warn(warning)
    size = _size_of(turn, n)
    if size <= max(memory.size // 2, FREE_BYTES // 2) or memory.try_reserve("prompt", size):
        return turn
    del turn  # A request that waits for memory must not be holding it.
    await memory.reserve("prompt", size)
    return await template.render(conversation, output, requester())


def _size_of(turn: RenderedChat, n: int) -> int:
    """Each choice has a parser, which reads the message that is continued."""
    grammar = (
        [turn.grammar.lark, *(part.text for part in turn.grammar.parts)] if turn.grammar else []
    )
    openings = n * sys.getsizeof(turn.opening) if turn.opening else 0
    return sum(map(sys.getsizeof, [turn.prompt, *grammar])) + openings


async def _fetched(conversation: Conversation, hosts: Collection[str]) -> Conversation:
    new, earlier = media_in(conversation)
    downloads, missing = Downloads(hosts), []
    for each in new:
        await downloads.fill(each)
    for each in earlier:
        try:
            await downloads.fill(each)
        except InvalidRequest:
            missing.append(each)
    return await _without(conversation, missing, "it could not be fetched")


async def _without(conversation: Conversation, media: list[Media], cause: str) -> Conversation:
    return await aside_if_large(without, conversation, media, cause) if media else conversation


def _senses_for(media: Iterable[Media]) -> list[Ability]:
    return [_SENSES[kind] for kind in sorted({each.kind for each in media})]
