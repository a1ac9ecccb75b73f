"""Tools, and the choice among them, as Anthropic's clients write them."""

import json
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, field_validator

from corral.api.core import Body, Unsupported
from corral.chat.conversation import Tool, ToolChoice


class GivenTool(Body):
    unsupported: ClassVar[Unsupported] = {"allowed_callers": (["direct"],)}
    inert = frozenset({"cache_control", "eager_input_streaming"})

    type: str = Field("custom", description="Anthropic's built-in tools are refused.")
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] = []
    strict: bool = Field(False, description="Refuses a schema that cannot be enforced whole.")
    defer_loading: bool = Field(False, description="Hidden until a `tool_reference` names it.")

    @field_validator("type")
    @classmethod
    def _refuse_built_in(cls, kind: str) -> str:
        if kind != "custom":
            raise ValueError(
                f"{kind[:64]} is one of Anthropic's built-in tools, which this server does not "
                "have. Leave it out, or define it with an input_schema and run it yourself"
            )
        return kind

    def tool(self, param: str) -> Tool:
        examples = [json.dumps(each, ensure_ascii=False) for each in self.input_examples]
        description = "\nExample input: ".join([self.description, *examples])
        return Tool(self.name, description, self.input_schema, self.strict, param)


class OpenChoice(Body):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None

    def choice(self) -> ToolChoice:
        disabled = self.disable_parallel_tool_use
        parallel = None if disabled is None else not disabled
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class NamedChoice(Body):
    inert = frozenset({"disable_parallel_tool_use"})

    type: Literal["tool"]
    name: str

    def choice(self) -> ToolChoice:
        return ToolChoice.named(self.name)


GivenChoice: TypeAlias = Annotated[OpenChoice | NamedChoice, Field(discriminator="type")]
