"""The messages of a chat completion request."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AliasChoices, Field, ValidationInfo, field_validator

from corral.api.core.body import Body
from corral.api.core.requests import tools
from corral.api.core.requests.parts import (
    KnownOrOther,
    Other,
    Parsed,
    Part,
    Unreadable,
    as_text,
    media_part,
    parts_or_text,
    without_blobs,
)
from corral.chat.conversation import Role
from corral.service.history import left_out


class TextPart(Body):
    inert = frozenset({"annotations", "cache_control", "prompt_cache_breakpoint"})

    type: Literal["text", "input_text", "output_text"]
    text: str = ""


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThinkingPart(Other):
    """Reasoning, as Anthropic, Mistral, OpenRouter and the AI SDK put it in a reply."""

    type: Literal["thinking", "reasoning", "reasoning_text", "redacted_thinking"]


class Address(Body):
    inert = frozenset({"detail", "format"})

    url: str = ""


class ImagePart(Body):
    inert = TextPart.inert | {"detail"}

    type: Literal["image_url", "input_image"]
    image_url: Address | str = ""


class Sound(Body):
    inert = frozenset({"format"})

    data: str = Field(validation_alias=AliasChoices("data", "url"))


class AudioPart(Body):
    type: Literal["input_audio", "audio_url"]
    input_audio: Sound = Field(validation_alias=AliasChoices("input_audio", "audio_url"))


_Known: TypeAlias = TextPart | RefusalPart | ThinkingPart | ImagePart | AudioPart
GivenPart: TypeAlias = Annotated[_Known | Other, KnownOrOther]


def _read_part(part: GivenPart, param: str) -> Part:
    match part:
        case TextPart() | RefusalPart():
            return part.text
        case ImagePart(image_url=given):
            return media_part("image", given if isinstance(given, str) else given.url, param)
        case AudioPart():
            return media_part("audio", part.input_audio.data, param)
        case Other(type="tool_use" | "tool_result"):  # These are Anthropic's blocks.
            return as_text(without_blobs(part.model_dump()))
    return part.unreadable(param)


def _reasoning_in(given: object) -> str:
    """Reasoning comes as a text, as an object that holds one, or as a list of either."""
    match given:
        case str():
            return given
        case list():
            return "".join(map(_reasoning_in, given))
        case dict():
            inside = (given.get(name) for name in ("thinking", "reasoning", "text", "summary"))
            return next(filter(None, map(_reasoning_in, inside)), "")
    return ""


_REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_text", "thinking"),
    *("thinking_blocks", "reasoning_details"),
)


class ChatMessage(Body):
    inert = frozenset(
        {"annotations", "audio", "cache_control", "parsed", "partial", "prefix", *_REASONING_FIELDS}
    )

    role: Role | Literal["function"]
    content: str | list[GivenPart] | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str = ""
    tool_calls: list[tools.EarlierCall] = Field(default_factory=list)
    function_call: tools.FunctionCall | None = None
    tool_call_id: str | int | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _take_any_result(cls, content: Any, info: ValidationInfo) -> Any:
        return parts_or_text(content) if info.data.get("role") in ("tool", "function") else content

    def parsed(self, index: int) -> Parsed:
        param, calls = f"messages[{index}].content", [each.call() for each in self.tool_calls]
        return Parsed.of(
            "tool" if self.role == "function" else self.role,
            self._parts(param),
            name=self.name,
            reasoning=self.reasoning_content or self._reasoning(),
            calls=[*calls, self.function_call.call("")] if self.function_call else calls,
            call_id=None if self.tool_call_id is None else str(self.tool_call_id),
        )

    def _parts(self, param: str) -> list[Part]:
        if self.content is None and self.role == "user":
            return [Unreadable("", f"{param}: Field required.", param, None)]
        content = self.content or self.refusal
        if not content and "audio" in (self.model_extra or ()):
            return [left_out("audio", "another server made it")]
        if isinstance(content, str):
            return [content]
        kept = (each for each in enumerate(content) if not isinstance(each[1], ThinkingPart))
        return [_read_part(part, f"{param}[{at}]") for at, part in kept]

    def _reasoning(self) -> str:
        """Proxies repeat the reasoning under several names, so the first that holds any counts."""
        if self.role != "assistant":
            return ""
        parts = self.content if isinstance(self.content, list) else []
        given = list(map((self.model_extra or {}).get, _REASONING_FIELDS))
        given.append([part.fields for part in parts if isinstance(part, ThinkingPart)])
        return next(filter(None, map(_reasoning_in, given)), "")
