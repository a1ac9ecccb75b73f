"""The pictures and sounds of a conversation: fetching them, and leaving out those of no use."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from corral.chat.conversation import Conversation
from corral.errors import InvalidRequest
from corral.protocol import Ability, Facts, Media
from corral.service.context import RequestContext
from corral.service.downloads import Downloads
from corral.service.history import media_in, without

T = TypeVar("T")

_ABILITIES: dict[str, Ability] = {"image": "see", "audio": "hear"}
_MOST_DAMAGED = 16
"""The worker names one damaged file at a time, and each costs another rendering."""


def abilities_for(media: Iterable[Media]) -> list[Ability]:
    return [_ABILITIES[kind] for kind in sorted({each.kind for each in media})]


async def without_unsupported_media(
    context: RequestContext, facts: Facts, conversation: Conversation
) -> Conversation:
    _, earlier = media_in(conversation)
    unsupported = [each for each in earlier if _ABILITIES[each.kind] not in facts.abilities]
    return await _without(context, conversation, unsupported, "this model cannot take one")


async def with_usable_media(
    context: RequestContext,
    facts: Facts,
    conversation: Conversation,
    hosts: Iterable[str],
    use: Callable[[Conversation], Awaitable[T]],
) -> T:
    """Calls `use` on the conversation, less the earlier media that prove to be of no use."""
    if not any(message.media for message in conversation.messages):
        return await use(conversation)
    conversation = await without_unsupported_media(context, facts, conversation)
    conversation = await _fetched(context, conversation, Downloads(context.memory, hosts))
    for _ in range(_MOST_DAMAGED):
        try:
            return await use(conversation)
        except InvalidRequest as error:
            _, earlier = media_in(conversation)
            fault = error.param, error.code
            damaged = [each for each in earlier if fault == (each.param, f"invalid_{each.kind}")]
            if not damaged:
                raise
        conversation = await _without(context, conversation, damaged, "its file cannot be read")
    return await use(conversation)


async def _fetched(
    context: RequestContext, conversation: Conversation, downloads: Downloads
) -> Conversation:
    (new, earlier), missing = media_in(conversation), []
    for each in new:
        await downloads.fill(each)
    for each in earlier:
        try:
            await downloads.fill(each)
        except InvalidRequest:
            missing.append(each)
    return await _without(context, conversation, missing, "it could not be fetched")


async def _without(
    context: RequestContext, chat: Conversation, media: list[Media], cause: str
) -> Conversation:
    return await context.offload(without, context, chat, media, cause) if media else chat
