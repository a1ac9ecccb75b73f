"""Tools and output formats, as chat completions and text completions ask for them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from corral.api.core.body import Body
from corral.api.core.requests.parts import earlier_call
from corral.chat.conversation import OutputFormat, Tool, ToolCall, ToolChoice
from corral.chat.tools.freeform import freeform_call, freeform_tool
from corral.errors import InvalidRequest

MOST_TOOLS = 1024


class Named(Body):
    name: str


class Function(Named):
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = Field(False, description="Refuses a schema that cannot be enforced whole.")

    def tool(self, param: str) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict, param)


class FunctionTool(Body):
    inert = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function

    def tool(self, param: str) -> Tool:
        return self.function.tool(f"{param}.function")


class CustomGrammar(Body):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class Custom(Named):
    description: str = ""
    format: CustomFormat | None = None


class CustomTool(Body):
    type: Literal["custom"]
    custom: Custom

    def tool(self, param: str) -> Tool:
        given = self.custom.format and self.custom.format.grammar
        grammar = (given.syntax, given.definition) if given else None
        return freeform_tool(self.custom.name, self.custom.description, grammar, f"{param}.custom")


class NamedFunction(Body):
    type: Literal["function"] = "function"
    function: Named


class NamedCustom(Body):
    type: Literal["custom"]
    custom: Named


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction | NamedCustom]


class AllowedChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


GivenChoice = (
    Literal["auto", "none", "required", "any"] | NamedFunction | NamedCustom | AllowedChoice
)


def tool_choice(given: GivenChoice, parallel: bool | None) -> ToolChoice:
    if isinstance(given, str):
        return ToolChoice("required" if given == "any" else given, parallel=parallel)
    if isinstance(given, AllowedChoice):
        allowed = given.allowed_tools
        return ToolChoice(allowed.mode, list(map(_name_of, allowed.tools)), parallel)
    return ToolChoice.named(_name_of(given))


def _name_of(tool: NamedFunction | NamedCustom) -> str:
    return tool.function.name if isinstance(tool, NamedFunction) else tool.custom.name


class FunctionCall(Body):
    inert = frozenset({"index", "parsed_arguments"})

    name: str = ""
    arguments: Any = ""

    def call(self, call_id: str) -> ToolCall:
        return earlier_call(call_id, self.name, self.arguments)


class CustomCall(Named):
    input: str = ""


class EarlierCall(Body):
    """A tool call in an earlier reply. Its `type` is ignored, since clients often get it wrong."""

    inert = frozenset({"index", "type"})

    id: str | int = ""
    function: FunctionCall = FunctionCall()
    custom: CustomCall | None = None

    def call(self) -> ToolCall:
        if self.custom:
            return freeform_call(str(self.id), self.custom.name, self.custom.input)
        return self.function.call(str(self.id))


Schema = Annotated[dict[str, Any], Field(description="A JSON schema.")]


class NamedSchema(Body):
    inert = frozenset({"name", "description", "strict"})

    json_schema: Schema = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: Schema | None = Field(None, alias="schema", description="As llama.cpp takes it.")

    def output(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        if self.type == "json_schema" and not (self.json_schema or self.bare_schema):
            raise InvalidRequest("response_format lacks its json_schema.", param="response_format")
        schema = self.json_schema.json_schema if self.json_schema else self.bare_schema
        if schema:
            return OutputFormat("json", schema, "response_format")
        return OutputFormat.json_object("response_format")
