"""Keeping one bad item from spoiling a history that an agent sends again with every request.

What the model cannot take is refused if it is in the newest message, whose sender can mend it.
Anywhere else, a note stands in its place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from corral.chat.conversation import Conversation, Message
from corral.protocol import Media
from corral.service.context import RequestContext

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


def without(
    context: RequestContext, conversation: Conversation, media: Sequence[Media], cause: str
) -> Conversation:
    """The conversation with a note in the place of each of `media`."""
    notes = {id(each): left_out(each.kind, cause) for each in media}
    for each in media:
        context.warn(f"{each.param}: {notes[id(each)].strip('[]')}")
    return replace(conversation, messages=[_noted(each, notes) for each in conversation.messages])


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
