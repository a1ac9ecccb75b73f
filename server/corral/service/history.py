"""Keeping one bad item from spoiling a history that an agent sends again with every request.

What the model cannot take is refused if it is in the newest message, whose sender can mend it.
Anywhere else, a note stands in its place.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from corral.chat.conversation import Conversation, Message
from corral.errors import InvalidRequest
from corral.protocol import Ability, Facts, Media
from corral.service.context import RequestContext
from corral.service.downloads import Downloads

T = TypeVar("T")

_ABILITIES: dict[str, Ability] = {"image": "see", "audio": "hear"}
_MOST_DAMAGED = 16
"""The worker names one damaged file at a time, and each costs another rendering."""
_NAMES = {"image": "A picture", "audio": "A sound"}


def newest(messages: Sequence[Message]) -> list[int]:
    """The indexes of the user's last message and of a reply begun after it, if they end the list.

    A message straight after a result does not count, because agents put a tool's files there.
    """
    places: list[int] = []
    for at in reversed(range(len(messages))):
        role = messages[at].role
        if role == "user":
            return places if at and messages[at - 1].role == "tool" else [*places, at]
        if role == "tool" or messages[at].calls or (role == "assistant" and places):
            break
        if role == "assistant":
            places.append(at)
    return places


def note_for(what: str, cause: str) -> str:
    """What the model reads instead. It has no index, which would change as history is trimmed."""
    return f"[{what} was left out here: {cause}.]"


def left_out(kind: str, cause: str) -> str:
    return note_for(_NAMES[kind], cause)


def media_in(conversation: Conversation) -> tuple[list[Media], list[Media]]:
    """The pictures and sounds of the newest message, and the earlier ones."""
    places = newest(conversation.messages)
    new: list[Media] = []
    earlier: list[Media] = []
    for at, message in enumerate(conversation.messages):
        for _, media in message.media:
            (new if at in places else earlier).append(media)
    return new, earlier


def abilities_for(media: Iterable[Media]) -> list[Ability]:
    return [_ABILITIES[kind] for kind in sorted({each.kind for each in media})]


async def without_unsupported(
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
    conversation = await without_unsupported(context, facts, conversation)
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
    context: RequestContext, chat: Conversation, media: Sequence[Media], cause: str
) -> Conversation:
    """The conversation with a note in the place of each of `media`."""

    def noted() -> Conversation:
        notes = {id(each): left_out(each.kind, cause) for each in media}
        for each in media:
            context.warn(f"{each.param}: {notes[id(each)].strip('[]')}")
        return replace(chat, messages=[_noted(each, notes) for each in chat.messages])

    return await context.offload(noted) if media else chat


def _noted(message: Message, notes: Mapping[int, str]) -> Message:
    if not message.media:
        return message
    parts: list[str | Media] = []
    start = 0
    for place, media in message.media:
        parts += [message.content[start:place], notes.get(id(media), media)]
        start = place
    parts.append(message.content[start:])
    noted = Message.of(message.role, [part for part in parts if part != ""])
    return replace(message, content=noted.content, media=noted.media)
