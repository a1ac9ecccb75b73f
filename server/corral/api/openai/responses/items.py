"""Input items, and the messages that they add up to."""

import base64
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Tag, TypeAdapter

from corral.api.http import Body, Unsupported
from corral.api.media import media_from
from corral.api.openai.chat_request import Sound
from corral.api.openai.responses.forms import Object, told_apart_by, written
from corral.api.openai.responses.tools import GivenTools, flat_name
from corral.chat.conversation import Message, ToolCall
from corral.chat.freeform import freeform_call
from corral.errors import InvalidRequest
from corral.protocol import Media

_PACKED = "corral:"


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def pack_reasoning(text: str) -> str:
    """For `encrypted_content`. It is no secret: the same item shows the text."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def _unpack_reasoning(packed: str) -> str:
    """Nothing, if it is another server's."""
    with suppress(ValueError):
        if packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""


class TextPart(Body):
    inert = frozenset(
        {"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"}
    )

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Body):
    unsupported: ClassVar[Unsupported] = {"file_id": ()}
    inert = TextPart.inert

    type: Literal["input_image"]
    image_url: str
    detail: str = Field("auto", description="It has no effect.")


class AudioPart(Body):
    type: Literal["input_audio"]
    input_audio: Sound


class FilePart(Body):
    inert = frozenset({"detail", "file_data", "file_id", "file_url", "filename"})

    type: Literal["input_file", "input_video"]


Part = TextPart | RefusalPart | ImagePart | AudioPart | FilePart
Content = str | list[Annotated[Part, Field(discriminator="type")]]


def _read_part(part: Part) -> str | Media:
    match part:
        case ImagePart():
            return media_from("image", part.image_url, "input")
        case AudioPart():
            return media_from("audio", part.input_audio.data, "input")
        case FilePart():
            raise _unreadable(f"This server reads no files. Leave out the {part.type} part.")
    return part.text


def _parts_of(content: str | Sequence[Part]) -> list[str | Media]:
    return [content] if isinstance(content, str) else list(map(_read_part, content))


def _text_of(content: str | Sequence[Part]) -> str:
    said = Message.of("assistant", _parts_of(content))
    if said.media:
        raise _unreadable("A message by the assistant can hold only text.")
    return said.content


def _unreadable(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="input", code="unsupported_content")


class _Item(Body):
    inert = frozenset({"async", "caller", "created_by", "parsed_arguments", "phase"})
    id_prefix: ClassVar[str] = "item"

    id: str | None = Field(default=None, max_length=512)
    status: str = "completed"

    def listed(self) -> Object:
        """As it is stored, and as `input_items` shows it."""
        return {**written(self), "id": self.id or new_id(self.id_prefix)}


class MessageItem(_Item):
    id_prefix = "msg"

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def listed(self) -> Object:
        item = super().listed()
        if isinstance(self.content, str):
            item["content"] = [{"type": "text", "text": self.content}]
        said = {"type": "output_text", "annotations": []}
        for part in item["content"]:
            if "text" in part:
                part |= said if self.role == "assistant" else {"type": "input_text"}
        return item


class ReasoningItem(_Item):
    id_prefix = "rs"

    type: Literal["reasoning"]
    summary: list[TextPart] = []
    content: list[TextPart] = []
    encrypted_content: str | None = None

    def text(self) -> str:
        whole = _text_of(self.content) or _unpack_reasoning(self.encrypted_content or "")
        return whole or _text_of(self.summary)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    id_prefix = "fc"

    type: Literal["function_call"]
    arguments: str = ""

    def call(self) -> ToolCall:
        name = flat_name(self.namespace, self.name)
        return ToolCall.from_json(self.call_id, name, self.arguments)


class CustomCallItem(_CallItem):
    id_prefix = "ctc"

    type: Literal["custom_tool_call"]
    input: str

    def call(self) -> ToolCall:
        return freeform_call(self.call_id, flat_name(self.namespace, self.name), self.input)


class ResultItem(_Item):
    id_prefix = "fco"

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Content

    def message(self) -> Message:
        name = self.name and flat_name(self.namespace, self.name)
        return Message.of("tool", _parts_of(self.output), name=name, call_id=self.call_id)


class ToolsItem(_Item):
    type: Literal["additional_tools"]
    role: str = "developer"
    tools: GivenTools


class SearchItem(_Item):
    """A search that another server ran. It holds no results, so the model is not told of it."""

    type: Literal["web_search_call"]
    action: dict[str, Any] | None = None


class Reference(_Item):
    type: Literal["item_reference"] = "item_reference"
    id: str = Field(max_length=512)


def _item_form(given: Object) -> str:
    untyped = "item_reference" if given.keys() <= {"id", "type"} else "message"
    return f"{given.get('type') or untyped} item"


Item = Annotated[
    Annotated[MessageItem, Tag("message item")]
    | Annotated[ReasoningItem, Tag("reasoning item")]
    | Annotated[FunctionCallItem, Tag("function_call item")]
    | Annotated[CustomCallItem, Tag("custom_tool_call item")]
    | Annotated[ResultItem, Tag("function_call_output item")]
    | Annotated[ResultItem, Tag("custom_tool_call_output item")]
    | Annotated[ToolsItem, Tag("additional_tools item")]
    | Annotated[SearchItem, Tag("web_search_call item")]
    | Annotated[Reference, Tag("item_reference item")],
    told_apart_by(
        _item_form,
        "Input should be an item of type message, reasoning, function_call, function_call_output, "
        "custom_tool_call, custom_tool_call_output, additional_tools or item_reference",
    ),
]

read_item = TypeAdapter[Item](Item).validate_python


def messages_of(items: Iterable[Item]) -> Iterator[Message]:
    spoken = (item for item in items if not isinstance(item, ToolsItem | SearchItem))
    for by_model, run in groupby(spoken, key=_is_the_models):
        if by_model:
            yield _one_reply(list(run))
            continue
        for item in run:
            if isinstance(item, ResultItem):
                yield item.message()
            elif isinstance(item, MessageItem):
                yield Message.of(item.role, _parts_of(item.content))


def _is_the_models(item: Item) -> bool:
    if isinstance(item, MessageItem):
        return item.role == "assistant"
    return isinstance(item, ReasoningItem | _CallItem)


def _one_reply(items: Sequence[Item]) -> Message:
    """A template wants a turn's reasoning, words and calls in one message."""
    words = [_text_of(item.content) for item in items if isinstance(item, MessageItem)]
    thoughts = [item.text() for item in items if isinstance(item, ReasoningItem)]
    return Message(
        "assistant",
        "\n\n".join(filter(None, words)),
        reasoning="\n\n".join(filter(None, thoughts)),
        calls=[i.call() for i in items if isinstance(i, FunctionCallItem | CustomCallItem)],
    )
