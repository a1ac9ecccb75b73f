"""Anthropic's content blocks, and what a model is shown for each."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import AliasChoices, BeforeValidator, Field

from corral.api.anthropic.tools import GivenTool
from corral.api.core import Body, Unsupported
from corral.api.core.requests.parts import (
    KnownOrOther,
    Other,
    Part,
    Unreadable,
    media_part,
    parts_or_text,
)

Parts: TypeAlias = list[Part]

_BY_TYPE = Field(discriminator="type")


class Block(Body):
    inert = frozenset({"cache_control", "caller", "citations", "parsed_output"})


class TextBlock(Block):
    type: Literal["text"]
    text: str = ""

    def parts(self, _param: str) -> Parts:
        return [self.text]


Texts: TypeAlias = str | list[TextBlock]


class OtherBlock(Other):
    def parts(self, param: str) -> Parts:
        return [self.unreadable(param)]


class Base64Source(Body):
    inert = frozenset({"media_type"})

    type: Literal["base64"]
    given: str = Field(alias="data")


class UrlSource(Body):
    type: Literal["url"]
    given: str = Field(alias="url")


_ImageSource: TypeAlias = Base64Source | UrlSource


class ImageBlock(Block):
    unsupported: ClassVar[Unsupported] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["image"]
    source: Annotated[_ImageSource | Other, KnownOrOther] | None = None

    def parts(self, param: str) -> Parts:
        if not isinstance(self.source, _ImageSource):
            return [Unreadable.of("A picture", param, "It keeps no files, so send it in base64")]
        return [media_part("image", self.source.given, param)]


class PlainSource(Body):
    inert = frozenset({"media_type"})

    type: Literal["text"]
    content: str = Field(alias="data")


class BlocksSource(Body):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, _BY_TYPE]]


class _CitableBlock(Block):
    citations: dict[str, Any] = {}

    def _uncited(self, param: str) -> Parts:
        if not self.citations.get("enabled"):
            return []
        cause = f"{param}: citations are not supported by this server. Leave them out."
        return [Unreadable("", cause, param, "unsupported_parameter")]


class DocumentBlock(_CitableBlock):
    type: Literal["document"]
    source: Annotated[PlainSource | BlocksSource | Other, KnownOrOther]
    title: str = ""
    context: str = ""

    def parts(self, param: str) -> Parts:
        if isinstance(self.source, Other):
            content: Parts = [Unreadable.of("A PDF", param, "Send the text of PDFs and files")]
        else:
            content = _parts_of(self.source.content, f"{param}.source.content")
        content += self._uncited(param)
        return _labelled("Document", content, Title=self.title, Context=self.context)


class SearchResultBlock(_CitableBlock):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    def parts(self, param: str) -> Parts:
        content = _parts_of(self.content, f"{param}.content") + self._uncited(param)
        return _labelled("Search result", content, Title=self.title, Source=self.source)


class ToolReferenceBlock(Block):
    type: Literal["tool_reference"]
    name: str = Field(validation_alias=AliasChoices("tool_name", "name"))

    def parts(self, _param: str) -> Parts:
        return [f"The tool {self.name} can now be called."]


class ToolDefinition(Body):
    type: Literal["tool_definition"]
    definition: GivenTool


class ToolChangeBlock(Block):
    """Offers a tool, or withdraws one, in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[ToolReferenceBlock | ToolDefinition | Other, KnownOrOther]

    @property
    def name(self) -> str | None:
        """The tool's name, or None for a tool of an MCP server, which the model cannot call."""
        if isinstance(self.tool, Other):
            return None
        return (self.tool.definition if isinstance(self.tool, ToolDefinition) else self.tool).name

    def parts(self, _param: str) -> Parts:
        when = "now" if self.type == "tool_addition" else "no longer"
        return [f"The tool {self.name} can {when} be called."] if self.name else []


Readable: TypeAlias = (
    TextBlock
    | ImageBlock
    | DocumentBlock
    | SearchResultBlock
    | ToolReferenceBlock
    | ToolChangeBlock
)
_Result: TypeAlias = str | list[Annotated[Readable | OtherBlock, KnownOrOther]]


class ToolResultBlock(Block):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str = ""
    content: Annotated[_Result, BeforeValidator(parts_or_text)] = ""
    is_error: bool = False
    status: Literal["running", "completed", "failed"] = "completed"

    def parts(self, param: str) -> Parts:
        parts = _parts_of(self.content, f"{param}.content")
        if not (self.is_error or self.status == "failed"):
            return parts
        # No chat template has a place for the flag, so the model is told in words.
        words = parts.pop(0) if parts and isinstance(parts[0], str) else ""
        return [f"Error: {words}", *parts]


class ToolUseBlock(Block):
    inert = Block.inert | {"server_name"}

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str = ""
    name: str = ""
    input: Any = {}


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class SilentBlock(Other):
    """A block that only Anthropic can use. It adds nothing to the prompt."""

    type: Literal["redacted_thinking", "fallback", "mcp_tool_listing"]


class CompactionBlock(Block):
    """A summary that stands for all that came before it."""

    inert = Block.inert | {"encrypted_content", "signature"}

    type: Literal["compaction"]
    content: str = ""
    tool_changes: list[ToolChangeBlock] = []


_Known: TypeAlias = (
    Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock | SilentBlock | CompactionBlock
)
AnyBlock: TypeAlias = Annotated[_Known | OtherBlock, KnownOrOther]


def _parts_of(content: str | Sequence[Readable | OtherBlock], param: str) -> Parts:
    if isinstance(content, str):
        return [content]
    return [part for at, block in enumerate(content) for part in block.parts(f"{param}[{at}]")]


def _labelled(kind: str, content: Parts, **labels: str) -> Parts:
    head = (f"{label}: {value}" for label, value in labels.items() if value)
    return [f"[{kind}]", *head, *content, f"[End of {kind.lower()}]"]
