"""Anthropic's content blocks, and what a model is shown for each."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from corral.api.http import Body, Unsupported
from corral.api.media import media_from
from corral.protocol import Media

Parts: TypeAlias = list[str | Media]

_NO_CITATIONS: Unsupported = {"citations": ({}, {"enabled": False})}


def _refuse_files(block: Any) -> Any:
    match block:
        case {"type": "image", "source": {"type": "file"}}:
            raise ValueError("This server keeps no files. Send the image in base64")
        case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            raise ValueError("PDFs and files are not supported by this server. Send their text")
    return block


_BY_TYPE = Field(discriminator="type")
_NO_FILES = BeforeValidator(_refuse_files)


class Block(Body):
    inert = frozenset({"cache_control", "caller", "citations", "parsed_output"})


class TextBlock(Block):
    type: Literal["text"]
    text: str

    def parts(self, _param: str) -> Parts:
        return [self.text]


Texts: TypeAlias = str | list[TextBlock]


class Base64Source(Body):
    inert = frozenset({"media_type"})

    type: Literal["base64"]
    given: str = Field(alias="data")


class UrlSource(Body):
    type: Literal["url"]
    given: str = Field(alias="url")


class ImageBlock(Block):
    unsupported: ClassVar[Unsupported] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]

    def parts(self, param: str) -> Parts:
        return [media_from("image", self.source.given, param)]


class PlainSource(Body):
    inert = frozenset({"media_type"})

    type: Literal["text"]
    content: str = Field(alias="data")


class BlocksSource(Body):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, _BY_TYPE, _NO_FILES]]


class DocumentBlock(Block):
    unsupported: ClassVar[Unsupported] = _NO_CITATIONS

    type: Literal["document"]
    source: Annotated[PlainSource | BlocksSource, _BY_TYPE]
    title: str = ""
    context: str = ""

    def parts(self, param: str) -> Parts:
        content = _parts_of(self.source.content, f"{param}.source.content")
        return _labelled("Document", content, Title=self.title, Context=self.context)


class SearchResultBlock(Block):
    unsupported: ClassVar[Unsupported] = _NO_CITATIONS

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    def parts(self, param: str) -> Parts:
        content = _parts_of(self.content, f"{param}.content")
        return _labelled("Search result", content, Title=self.title, Source=self.source)


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    tool_name: str

    def parts(self, _param: str) -> Parts:
        return [f"The tool {self.tool_name} can now be called."]


Readable: TypeAlias = (
    TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
)


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Readable, _BY_TYPE, _NO_FILES]] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def parts(self, param: str) -> Parts:
        parts = _parts_of(self.content, f"{param}.content")
        if not (self.is_error or self.status == "failed"):
            return parts
        # No chat template has a place for the flag, so the model is told in words.
        words = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        return [f"Error: {words}", *parts]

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


UserBlock: TypeAlias = Annotated[Readable | ToolResultBlock, _BY_TYPE, _NO_FILES]
AssistantBlock: TypeAlias = Annotated[
    TextBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock, _BY_TYPE
]


def text_of(content: str | Iterable[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


def _parts_of(content: str | Sequence[Readable], param: str) -> Parts:
    if isinstance(content, str):
        return [content]
    return [part for at, block in enumerate(content) for part in block.parts(f"{param}[{at}]")]


def _labelled(kind: str, content: Parts, **labels: str) -> Parts:
    head = (f"{label}: {value}" for label, value in labels.items() if value)
    return [f"[{kind}]", *head, *content, f"[End of {kind.lower()}]"]
