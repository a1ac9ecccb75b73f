"""Messages from their parts, some of which the server may be unable to read.

Such a part is refused in the newest message and replaced by a note in any other, for the reason
that `corral.service.history` gives.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import reduce
from operator import or_
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_args

import msgspec
from pydantic import Discriminator, Field, GetCoreSchemaHandler, GetPydanticSchema, Tag
from pydantic_core import CoreSchema

from corral.api.core.body import Body
from corral.api.core.requests.media import media_from
from corral.chat.conversation import Message, Role, ToolCall
from corral.errors import InvalidRequest
from corral.protocol.values import Media
from corral.service.history import left_out, newest, note_for

Warn: TypeAlias = Callable[[str], None]
"""Adds a warning to the reply."""

_PART_TYPE = re.compile(
    r"text|document|search_result|(tool|input|output)_\w+|(image|audio|video)(_url)?"
)
"""Tells a result that is made of parts from one that is a list of records with a `type`."""
_FILE = re.compile(r"(data:[\w/+.-]+;base64,)?[A-Za-z0-9+/]{2048,}+={0,2}")


class Unreadable(NamedTuple):
    note: str
    """What the model reads in its place."""
    cause: str
    param: str
    code: str | None = "unsupported_content"

    @classmethod
    def of(cls, what: str, param: str, way_out: str = "Leave it out") -> "Unreadable":
        cause = f"{param}: {what} cannot be read by this server. {way_out}."
        return cls(note_for(what, "it cannot be read by this server"), cause, param)


Part: TypeAlias = str | Media | Unreadable


class Other(Body):
    """An object of a type that corral does not know. Its fields are kept as they came."""

    type: str

    def model_post_init(self, _: Any) -> None:
        """This replaces `Body`'s check, so that its fields are not logged as unknown."""

    @property
    def fields(self) -> dict[str, Any]:
        return self.model_extra or {}

    def unreadable(self, param: str) -> Unreadable:
        return Unreadable.of(f"Content of type {self.type[:64]!r}", param)


def _known_or_other(union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    *forms, other = get_args(union)
    types = {kind for form in forms for kind in get_args(form.model_fields["type"].annotation)}

    def tag(given: object) -> str:
        kind = given.get("type") if isinstance(given, dict) else None
        return "(other)" if isinstance(kind, str) and kind not in types else "(known)"

    known = Annotated[reduce(or_, forms), Field(discriminator="type"), Tag("(known)")]  # type: ignore[valid-type]
    tagged = Annotated[known | Annotated[other, Tag("(other)")], Discriminator(tag)]  # type: ignore[valid-type]
    return handler.generate_schema(tagged)


KnownOrOther = GetPydanticSchema(_known_or_other)
"""Annotates a union that is told apart by `type`, and whose last member takes any unknown type."""


class Parsed(NamedTuple):
    """A message, with notes in the place of its unreadable parts."""

    message: Message
    unreadable: list[Unreadable]

    @classmethod
    def of(cls, role: Role, parts: Iterable[Part], **more: Any) -> "Parsed":
        readable: list[str | Media] = []
        unreadable: list[Unreadable] = []
        for part in parts:
            if not isinstance(part, Unreadable):
                readable.append(part)
                continue
            unreadable.append(part)
            if part.note:
                readable.append(part.note)
        return cls(Message.of(role, readable, **more), unreadable)


def messages_from(history: Iterable[Parsed], warn: Warn) -> list[Message]:
    history = list(history)
    messages = [parsed.message for parsed in history]
    new = newest(messages)
    for at, parsed in enumerate(history):
        if parsed.unreadable and at in new:
            _, cause, param, code = parsed.unreadable[0]
            raise InvalidRequest(cause, param=param, code=code)
        for part in parsed.unreadable:
            warn(f"{part.param}: {part.note.strip('[]')}" if part.note else part.cause)
    return messages


def media_part(kind: Literal["image", "audio"], given: str, param: str) -> Media | Unreadable:
    try:
        return media_from(kind, given, param)
    except InvalidRequest as error:
        note = left_out(kind, "its file cannot be read")
        return Unreadable(note, error.message, param, error.code)


def earlier_call(call_id: str, name: str, arguments: object) -> ToolCall:
    """Clients send back whatever arguments a model once wrote, which need not be an object."""
    if isinstance(arguments, Mapping):
        return ToolCall(call_id, name, arguments)
    return ToolCall.from_json(call_id, name, as_text(arguments))


def parts_or_text(result: object) -> object:
    """Agents pass on whatever a tool returned, and need not have made a text of it."""
    if isinstance(result, list):
        types = [each.get("type") if isinstance(each, dict) else None for each in result]
        named = [kind for kind in types if isinstance(kind, str)]
        if not result or (len(named) == len(result) and any(map(_PART_TYPE.fullmatch, named))):
            return result
    return as_text(without_blobs(result))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def without_blobs(value: Any, opaque: Collection[str] = ()) -> Any:
    """The value without files in base64, encrypted content and the fields in `opaque`."""
    if isinstance(value, dict):
        return {
            name: without_blobs(each)
            for name, each in value.items()
            if name not in opaque and name != "encrypted_content"
        }
    if isinstance(value, list):
        return list(map(without_blobs, value))
    if isinstance(value, str) and _FILE.fullmatch(value):
        return note_for("A file", "it cannot be read by this server")
    return value
