"""Anthropic's content blocks, and the text that a model reads for each."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from corral.api.http import Body, Unsupported

_NO_CITATIONS: Unsupported = {"citations": ({}, {"enabled": False})}


def _refuse_media(block: Any) -> Any:
    match block:
        case {"type": "image"}:
            raise ValueError("Images are not supported by this server. Send text")
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            raise ValueError("PDFs and files are not supported by this server. Send their text")
    return block


_BY_TYPE = Field(discriminator="type")
_NO_MEDIA = BeforeValidator(_refuse_media)


class Block(Body):
    inert = frozenset({"cache_control", "caller", "citations", "parsed_output"})


class TextBlock(Block):
    type: Literal["text"]
    text: str


Texts: TypeAlias = str | list[Annotated[TextBlock, _NO_MEDIA]]


class PlainSource(Body):
    inert = frozenset({"media_type"})

    type: Literal["text"]
    content: str = Field(alias="data")


class BlocksSource(Body):
    type: Literal["content"]
    content: Texts


class DocumentBlock(Block):
    unsupported: ClassVar[Unsupported] = _NO_CITATIONS

    type: Literal["document"]
    source: Annotated[PlainSource | BlocksSource, _BY_TYPE]
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return _labelled("Document", self.source.content, Title=self.title, Context=self.context)


class SearchResultBlock(Block):
    unsupported: ClassVar[Unsupported] = _NO_CITATIONS

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    @property
    def text(self) -> str:
        return _labelled("Search result", self.content, Title=self.title, Source=self.source)


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


Readable: TypeAlias = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Readable, _BY_TYPE, _NO_MEDIA]] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def text(self) -> str:
        # No chat template has a place for the flag, so the model is told in words.
        failed = self.is_error or self.status == "failed"
        return f"Error: {text_of(self.content)}" if failed else text_of(self.content)

    @property
    def referenced_tools(self) -> list[str]:
        blocks = [] if isinstance(self.content, str) else self.content
        return [block.tool_name for block in blocks if isinstance(block, ToolReferenceBlock)]


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Block):
    """Only Anthropic can read one, so it adds nothing to the prompt."""

    type: Literal["redacted_thinking"]
    data: str


UserBlock: TypeAlias = Annotated[Readable | ToolResultBlock, _BY_TYPE, _NO_MEDIA]
AssistantBlock: TypeAlias = Annotated[
    TextBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock, _BY_TYPE, _NO_MEDIA
]


def text_of(content: str | Iterable[Readable]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _labelled(kind: str, content: Texts, **labels: str) -> str:
    head = "".join(f"{label}: {value}\n" for label, value in labels.items() if value)
    return f"[{kind}]\n{head}{text_of(content)}\n[End of {kind.lower()}]"
