"""A conversation and what is asked of its reply, whichever API they came through."""

import json
import re
from collections import UserDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeAlias

from corral.errors import InvalidRequest
from corral.protocol import Effort, Media

Role: TypeAlias = Literal["system", "developer", "user", "assistant", "tool"]
Schema: TypeAlias = Mapping[str, Any]
InputGrammar: TypeAlias = tuple[Literal["lark", "regex"], str]

NAME_CHARACTER = r"[\w.:/-]"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOOL_NAME = re.compile(rf"{NAME_CHARACTER}{{1,256}}")


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]

    @classmethod
    def from_json(cls, call_id: str, name: str, arguments: str) -> "ToolCall":
        return cls(call_id, name, _EncodedArguments(arguments))


class _EncodedArguments(UserDict[str, Any]):
    """Arguments that are decoded only in a renderer, where costly work has its limits."""

    def __init__(self, text: str) -> None:
        self._text = text

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        """Agents replay calls that were cut short, so anything but an object is kept as text."""
        try:
            decoded = json.loads(self._text or "{}")
            decoded = json.loads(_SURROGATE.sub("\ufffd", json.dumps(decoded, ensure_ascii=False)))
        except (ValueError, RecursionError):
            decoded = None
        return decoded if isinstance(decoded, dict) else {"text": self._text}


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    """The speaker's name. A tool's result is given the name of the call that it answers."""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    call_id: str | None = None
    """The call that a tool's result answers."""
    media: Sequence[tuple[int, Media]] = ()
    """Pictures and sounds, each with its offset in the content."""

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @classmethod
    def of(cls, role: Role, parts: Iterable[str | Media], **more: Any) -> "Message":
        """Texts that follow each other are joined with a newline."""
        texts: list[str] = []
        media: list[tuple[int, Media]] = []
        for is_text, run in groupby(parts, key=lambda part: isinstance(part, str)):
            if is_text:
                texts.append("\n".join(map(str, run)))
            else:
                place = sum(map(len, texts))
                media += [(place, each) for each in run if isinstance(each, Media)]
        return cls(role, "".join(texts), media=media, **more)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Refuse the request if any of the schema cannot be enforced, instead of enforcing the rest."""
    param: str = "tools"
    """The request field to blame."""
    grammar: InputGrammar | None = None
    """What the input of a tool that takes free text must match."""

    def __post_init__(self) -> None:
        if not _TOOL_NAME.fullmatch(self.name):
            rule = "a tool's name is 1 to 256 letters, digits and any of _ . : / -"
            raise InvalidRequest(f"{self.param}: {rule}", param=self.param)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None
    """The only tools that may be called. All are still listed, to keep the prefix cache."""
    parallel: bool | None = None
    """Whether a reply may hold several calls. None leaves it to what the model was trained on."""

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        return cls("required", [name], parallel=False)


@dataclass(frozen=True, slots=True)
class ReasoningRequest:
    enabled: bool | None = None
    """None leaves it to the template."""
    implied: bool = False
    """Whether `enabled` is only the dialect's default, which a model's own default replaces."""
    effort: Effort | None = None
    budget: int | None = None
    """The most tokens of reasoning."""
    budget_message: str = ""
    """The text that ends reasoning which has used up its budget."""
    shown: Literal["apart", "inline", "both"] = "apart"


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = ToolChoice()
    reasoning: ReasoningRequest = ReasoningRequest()
    continue_last: bool = False
    """The reply goes on from the end of the last message, and opens no turn of its own."""
    add_generation_prompt: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """More JSON values for the template."""

    def callable_tools(self) -> list[Tool]:
        choice, known = self.tool_choice, {tool.name: tool for tool in self.tools}
        if len(known) < len(self.tools):
            raise InvalidRequest("Two tools have the same name.", param="tools")
        names = known if choice.names is None else choice.names
        if unknown := [name for name in names if name not in known]:
            message = f"tool_choice names {unknown[0][:256]!r}, which is not among the tools."
            raise InvalidRequest(message, param="tool_choice")
        if choice.mode == "required" and not names:
            raise InvalidRequest("tool_choice needs a call, but no tool is given.", param="tools")
        return [] if choice.mode == "none" else [known[name] for name in dict.fromkeys(names)]


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What the answer must be, after any reasoning."""

    kind: Literal["json", "gbnf", "regex", "choice"]
    value: Any
    """A JSON schema, a grammar, a pattern, or a list of strings."""
    param: str
    """The request field to blame."""

    @classmethod
    def json_object(cls, param: str) -> "OutputFormat":
        return cls("json", {"type": "object"}, param)
