"""The bodies of requests to create a message and to count its tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.api.anthropic.content import Texts, ToolChangeBlock, ToolDefinition
from corral.api.anthropic.messages import EffortConfig, Turn, messages_of, tool_changes
from corral.api.anthropic.tools import GivenChoice, GivenTool, OpenChoice
from corral.api.core import Body, Unsupported
from corral.api.core.requests.chat import MOST_MESSAGES
from corral.api.core.requests.generation import CacheSalt, StopString, stop_strings
from corral.api.core.requests.parts import Warn
from corral.api.core.requests.reasoning import ReasoningOptions
from corral.api.core.requests.tools import MOST_TOOLS, Schema
from corral.chat.conversation import Conversation, Message, OutputFormat, ReasoningRequest, Tool
from corral.config.sampling import INT32_MAX, SamplingOptions
from corral.errors import InvalidRequest
from corral.service import GenerationRequest

TokenCount = Annotated[int, Field(ge=0, le=INT32_MAX)]

_EDITS_THAT_KEEP_ALL = tuple(
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for keep in ("all", {"type": "all"})
)


class JsonFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonFormat | None = None


class PromptBody(ReasoningOptions):
    unsupported: ClassVar[Unsupported] = {
        "compaction": (),
        "container": (),
        "context_management": ({}, {"edits": []}, *_EDITS_THAT_KEEP_ALL),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "thread": (),
    }
    inert = frozenset(
        {
            "billing_policy",
            "cache_control",
            "diagnostics",
            "fallback_credit_token",
            "fallbacks",
            "inference_geo",
            "metadata",
            "server_timeout_minutes",
            "service_tier",
            "speed",
        }
    )

    model: str | None = Field(None, description="Left out, it is the first that can chat.")
    system: Texts = ""
    messages: list[Turn] = Field(
        min_length=1,
        max_length=MOST_MESSAGES,
        description="A last message by the assistant is continued.",
    )
    tools: list[GivenTool] = Field([], max_length=MOST_TOOLS)
    tool_choice: GivenChoice = OpenChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = Field(None, description="`output_config.format`'s old name.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")

    def conversation(self, warn: Warn) -> Conversation:
        if not (messages := messages_of(self.system, self.messages, warn)):
            raise InvalidRequest("messages: None of them has any content.", param="messages")
        last = messages[-1]
        return Conversation(
            messages=messages,
            tools=self._loaded_tools(),
            tool_choice=self.tool_choice.choice(),
            reasoning=self._reasoning(last),
            continue_last=last.role == "assistant" and not last.calls,
            variables=self.chat_template_kwargs,
        )

    def output(self) -> OutputFormat | None:
        if given := self.output_config.format:
            return OutputFormat("json", given.json_schema, "output_config.format")
        if given := self.output_format:
            return OutputFormat("json", given.json_schema, "output_format")
        return None

    def _loaded_tools(self) -> list[Tool]:
        """The tools on offer at the end of the conversation, in the order of their definitions."""
        tools = [(given, f"tools[{at}]") for at, given in enumerate(self.tools)]
        offered = {given.name for given in self.tools if not given.defer_loading}
        defined: dict[str, GivenTool] = {}
        for change in tool_changes(self.messages):
            if change.name:
                (offered.discard if change.type == "tool_removal" else offered.add)(change.name)
            if isinstance(change, ToolChangeBlock) and isinstance(change.tool, ToolDefinition):
                defined[change.tool.definition.name] = change.tool.definition
        offered.update(self.tool_choice.choice().names or ())
        tools = [each for each in tools if each[0].name not in defined]
        tools += [(given, "messages.tool_addition") for given in defined.values()]
        if len(tools) > MOST_TOOLS:
            raise InvalidRequest(f"There are more than {MOST_TOOLS} tools in all.", param="tools")
        return [given.tool(param) for given, param in tools if given.name in offered]

    def _reasoning(self, last: Message) -> ReasoningRequest:
        """As in Anthropic's API, reasoning is off unless the request mentions it."""
        effort = self.output_config.effort
        for turn in self.messages:
            if turn.role == "system":
                effort = turn.output_config.effort or effort
        asked = self.asked_reasoning(after_a_result=last.role == "tool", effort=effort)
        return (
            ReasoningRequest(enabled=False, implied=True) if asked == ReasoningRequest() else asked
        )


class MessageBody(PromptBody, SamplingOptions):
    max_tokens: TokenCount = Field(description="0 only fills the cache.")
    stop_sequences: list[StopString] = Field([], max_length=64)
    stream: bool = False
    cache_salt: CacheSalt = ""

    def request(self, warn: Warn) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            prompt=self.conversation(warn),
            sampling=self,
            output=self.output(),
            max_tokens=self.max_tokens,
            stop=stop_strings(self.stop_sequences),
            cache_scope=self.cache_salt,
            # Reasoning that is not displayed still travels in its block's signature.
            hides_reasoning=self.hides_reasoning and self.displays_reasoning,
        )
