"""Input items."""

import secrets
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, get_args

from pydantic import BeforeValidator, Field, TypeAdapter

from corral.api.core import Body, Unsupported
from corral.api.core.packed_reasoning import unpack_reasoning
from corral.api.core.requests.chat_messages import RefusalPart, Sound
from corral.api.core.requests.parts import KnownOrOther, Other, as_text, parts_or_text
from corral.api.core.requests.reasoning import Verbosity
from corral.api.openai.responses.forms import Object, as_json
from corral.api.openai.responses.tools import GivenTools, flat_name
from corral.chat.conversation import ToolCall
from corral.chat.tools.freeform import freeform_call
from corral.protocol.values import Effort


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


class TextPart(Body):
    inert = frozenset(
        {"annotations", "cache_control", "logprobs", "parsed", "prompt_cache_breakpoint"}
    )

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str = ""


_TEXT_TYPES = get_args(TextPart.model_fields["type"].annotation)


class ImagePart(Body):
    inert = TextPart.inert

    type: Literal["input_image"]
    image_url: str | None = None
    file_id: str | None = None
    detail: str = Field("auto", description="It has no effect.")


class AudioPart(Body):
    type: Literal["input_audio"]
    input_audio: Sound


_KnownPart: TypeAlias = TextPart | RefusalPart | ImagePart | AudioPart
GivenPart: TypeAlias = Annotated[_KnownPart | Other, KnownOrOther]
Content: TypeAlias = str | list[GivenPart]


def _text_of(parts: Sequence[GivenPart]) -> str:
    return "\n".join(part.text for part in parts if isinstance(part, TextPart))


class _Item(Body):
    inert = frozenset({"async", "caller", "created_by", "parsed_arguments", "phase"})
    id_prefix: ClassVar[str] = "item"

    id: str | None = Field(default=None, max_length=512)
    status: str = "completed"

    def listed(self) -> Object:
        """The item as it is stored, and as `input_items` shows it."""
        return {**as_json(self), "id": self.id or new_id(self.id_prefix)}


class MessageItem(_Item):
    id_prefix = "msg"

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""

    def listed(self) -> Object:
        item = super().listed()
        if isinstance(self.content, str):
            item["content"] = [{"type": "text", "text": self.content}]
        output = {"type": "output_text", "annotations": []}
        for part in item["content"]:
            if part["type"] in _TEXT_TYPES:
                part |= output if self.role == "assistant" else {"type": "input_text"}
        return item


class ReasoningItem(_Item):
    id_prefix = "rs"

    type: Literal["reasoning"]
    summary: list[GivenPart] = []
    content: list[GivenPart] = []
    encrypted_content: str | None = None

    def text(self) -> str:
        whole = _text_of(self.content) or unpack_reasoning(self.encrypted_content or "")
        return whole or _text_of(self.summary)


class _CallItem(_Item):
    call_id: str
    name: str = ""
    namespace: str | None = None


class FunctionCallItem(_CallItem):
    id_prefix = "fc"

    type: Literal["function_call"]
    arguments: Annotated[str, BeforeValidator(as_text)] = ""

    def call(self) -> ToolCall:
        name = flat_name(self.namespace, self.name)
        return ToolCall.from_json(self.call_id, name, self.arguments)


class CustomCallItem(_CallItem):
    id_prefix = "ctc"

    type: Literal["custom_tool_call"]
    input: str = ""

    def call(self) -> ToolCall:
        return freeform_call(self.call_id, flat_name(self.namespace, self.name), self.input)


class ResultItem(_Item):
    id_prefix = "fco"

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    output: Annotated[Content, BeforeValidator(parts_or_text)] = ""


class ToolsItem(_Item):
    type: Literal["additional_tools", "tool_search_output"]
    role: str = "developer"
    call_id: str | None = None
    execution: str | None = None
    tools: GivenTools


class _ReasoningUpdate(Body):
    effort: Effort | None = None


class _TextUpdate(Body):
    unsupported: ClassVar[Unsupported] = {"format": ()}

    verbosity: Verbosity | None = None


class SettingsItem(_Item):
    """Changes a setting from here on."""

    unsupported: ClassVar[Unsupported] = {"tools": ()}

    type: Literal["configuration_update"]
    reasoning: _ReasoningUpdate = _ReasoningUpdate()
    text: _TextUpdate = _TextUpdate()


class OtherItem(Other, _Item):
    """An item of any other type, mostly the work of a tool that OpenAI runs or defines."""


class SearchItem(_Item):
    """A search that another server ran. It holds no results, so the model is not told of it."""

    type: Literal["web_search_call"]
    action: dict[str, Any] | None = None


class Reference(_Item):
    type: Literal["item_reference"] = "item_reference"
    id: str = Field(max_length=512)


_KnownItem: TypeAlias = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | ResultItem
    | ToolsItem
    | SettingsItem
    | SearchItem
    | Reference
)


def _typed(given: object) -> object:
    """A message and a reference may leave their type out."""
    if not isinstance(given, dict) or given.get("type"):
        return given
    return given | {"type": "item_reference" if given.keys() <= {"id", "type"} else "message"}


Item: TypeAlias = Annotated[_KnownItem | OtherItem, KnownOrOther, BeforeValidator(_typed)]

read_item = TypeAdapter[Item](Item).validate_python
