"""Tools as the Responses API gives them, and the flat list that a model is shown."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from corral.api.core import Body, Unsupported
from corral.api.core.requests.tools import MOST_TOOLS, CustomGrammar, Function, Named
from corral.api.openai.responses.forms import Object
from corral.chat.conversation import Tool, ToolChoice
from corral.chat.tools.freeform import freeform_tool
from corral.errors import InvalidRequest

_HOSTED = (
    "apply_patch",
    "clock",
    "code_interpreter",
    "computer",
    "file_search",
    "image_generation",
    "local_shell",
    "mcp",
    "programmatic_tool_calling",
    "shell",
    "tool_search",
    "video_read",
    "web_search",
)
"""The starts of the hosted tools' types, some of which go on with `_preview` or a date."""

_log = logging.getLogger(__name__)


class _Called(Named):
    unsupported: ClassVar[Unsupported] = {
        "allowed_callers": (["direct"], ["direct", "programmatic"], ["programmatic", "direct"])
    }
    inert = frozenset({"async", "defer_loading", "output_schema"})


class FunctionTool(_Called, Function):
    type: Literal["function"] = "function"


class AnyText(Body):
    type: Literal["text"]


class GrammarText(CustomGrammar):
    type: Literal["grammar"]


class CustomTool(_Called):
    type: Literal["custom"]
    description: str = ""
    format: GrammarText | AnyText | None = None

    def tool(self, param: str) -> Tool:
        given = self.format
        grammar = (given.syntax, given.definition) if isinstance(given, GrammarText) else None
        return freeform_tool(self.name, self.description, grammar, param)


class Namespace(Named):
    type: Literal["namespace"]
    description: str = ""
    tools: list[FunctionTool | CustomTool] = Field(max_length=MOST_TOOLS)


class HostedTool(Body):
    """A tool that OpenAI runs or defines. The model is not shown it."""

    type: str

    def model_post_init(self, _: Any) -> None:
        """This replaces `Body`'s check, so that its settings are not logged as unknown."""


def _told_apart_by(form_of: Callable[[Object], str], expected: str) -> Discriminator:
    """`form_of` gives an object's tag. The message for one without a known tag is `expected`."""
    return Discriminator(
        lambda given: form_of(given) if isinstance(given, dict) else None,
        custom_error_type="unknown_form",
        custom_error_message=expected,
    )


def _hosted_kind(given: object) -> str | None:
    return next((kind for kind in _HOSTED if str(given).startswith(kind)), None)


def _tool_form(given: Object) -> str:
    kind = given.get("type") or "function"
    return "hosted tool" if _hosted_kind(kind) else f"{kind} tool"


GivenTool = Annotated[
    Annotated[FunctionTool, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[Namespace, Tag("namespace tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    _told_apart_by(_tool_form, "Input should be a tool of type function, custom or namespace"),
]
GivenTools = Annotated[list[GivenTool], Field(max_length=MOST_TOOLS)]


class NamedChoice(Named):
    type: Literal["function", "custom", "namespace"]
    namespace: str | None = None


_OneChoice = Annotated[
    Annotated[NamedChoice, Tag("named tool")] | Annotated[HostedTool, Tag("hosted tool")],
    _told_apart_by(
        lambda given: "hosted tool" if _hosted_kind(given.get("type")) else "named tool",
        "Input should be an object that names a tool",
    ),
]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_OneChoice] = Field(max_length=MOST_TOOLS)


GivenChoice = Literal["auto", "none", "required"] | AllowedChoice | _OneChoice


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class Offer(NamedTuple):
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    name: str
    namespace: str | None
    freeform: bool


class Toolbox:
    def __init__(self, given: Sequence[GivenTool], added: Sequence[Sequence[GivenTool]]) -> None:
        """A tool that the input adds takes the place of an earlier one of its name."""
        self.offers = _by_flat_name(given, "tools")
        for more in added:
            self.offers |= _by_flat_name(more, "input.additional_tools")
        if len(self.offers) > MOST_TOOLS:
            raise InvalidRequest(f"There are more than {MOST_TOOLS} tools in all.", param="tools")
        self._has_hosted = any(isinstance(tool, HostedTool) for tool in given)

    def choice(self, given: GivenChoice, parallel: bool | None) -> ToolChoice:
        if isinstance(given, str):
            if given == "required" and self._has_hosted and not self.offers:
                raise _cannot_run()
            return ToolChoice(given, parallel=parallel)
        if isinstance(given, HostedTool):
            raise _cannot_run()
        if isinstance(given, NamedChoice):
            return ToolChoice("required", self._meant(given), parallel=False)
        named = [each for each in given.tools if isinstance(each, NamedChoice)]
        if given.mode == "required" and given.tools and not named:
            raise _cannot_run()
        names = dict.fromkeys(name for each in named for name in self._meant(each))
        return ToolChoice(given.mode, list(names), parallel)

    def _meant(self, choice: NamedChoice) -> list[str]:
        """The API has no field for a chosen tool's namespace, so its bare name finds it too."""
        flat, offers = flat_name(choice.namespace, choice.name), self.offers.items()
        if choice.type == "namespace":
            return [name for name, offer in offers if offer.namespace == flat] or [flat]
        if flat in self.offers:
            return [flat]
        return [name for name, offer in offers if offer.name == flat] or [flat]


def _by_flat_name(given: Sequence[GivenTool], param: str) -> dict[str, Offer]:
    offers: dict[str, Offer] = {}
    for at, each in enumerate(given):
        for offer in _offers(each, f"{param}[{at}]"):
            if offers.setdefault(offer.tool.name, offer) is not offer:
                message = f"Two tools are named {offer.tool.name!r}."
                raise InvalidRequest(message, param=offer.tool.param)
    return offers


def _offers(given: GivenTool, param: str) -> Iterator[Offer]:
    if isinstance(given, HostedTool):
        _note_left_out(_hosted_kind(given.type))
    elif isinstance(given, Namespace):
        for at, member in enumerate(given.tools):
            tool = member.tool(f"{param}.tools[{at}]")
            # Only the first tool gets the namespace's description, which can be long.
            description = tool.description if at else f"{given.description}\n\n{tool.description}"
            name = flat_name(given.name, member.name)
            tool = replace(tool, name=name, description=description.strip())
            yield Offer(tool, member.name, given.name, isinstance(member, CustomTool))
    else:
        yield Offer(given.tool(param), given.name, None, isinstance(given, CustomTool))


@cache
def _note_left_out(kind: str) -> None:
    _log.warning("Leaving the hosted tool %r out of requests: corral cannot run it", kind)


def _cannot_run() -> InvalidRequest:
    return InvalidRequest(
        "tool_choice demands a hosted tool, which this server cannot run. "
        "Offer a function or a custom tool instead.",
        param="tool_choice",
        code="unsupported_parameter",
    )
