"""The bodies of requests to create a message and to count its tokens."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.api.anthropic.content import Texts
from corral.api.anthropic.tools import GivenChoice, GivenTool, OpenChoice
from corral.api.anthropic.turns import EffortConfig, Turn, messages_of
from corral.api.http import Body, Unsupported
from corral.api.openai.chat_request import MOST_MESSAGES
from corral.api.openai.generation_request import CacheSalt, StopString
from corral.api.openai.tools import MOST_TOOLS, Schema
from corral.chat.conversation import Conversation, Message, OutputFormat, Thinking, Tool
from corral.errors import InvalidRequest
from corral.sampling_options import INT32_MAX, SamplingOptions
from corral.service.generation import GenerationRequest

TokenCount = Annotated[int, Field(ge=0, le=INT32_MAX)]

_EDITS_THAT_KEEP_ALL = tuple(
    {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    for keep in ("all", {"type": "all"})
)


class ThinkingConfig(Body):
    inert = frozenset({"block_binding"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = Field(
        "summarized", description="`summarized` shows all of the thinking, and the others none."
    )


class JsonFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: JsonFormat | None = None


class PromptBody(Body):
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
    thinking: ThinkingConfig | None = Field(
        None, description="Left out, the model thinks only if an effort is given."
    )
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = Field(None, description="`output_config.format`'s old name.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")

    def conversation(self) -> Conversation:
        if not (messages := list(messages_of(self.system, self.messages))):
            raise InvalidRequest("messages: None of them has any content.", param="messages")
        last = messages[-1]
        return Conversation(
            messages=messages,
            tools=self._loaded_tools(),
            tool_choice=self.tool_choice.choice(),
            thinking=self._thinking(last),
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
        results = (each for turn in self.messages if turn.role == "user" for each in turn.results)
        referenced = {name for result in results for name in result.referenced_tools}
        referenced.update(self.tool_choice.choice().names or ())
        return [
            given.tool(f"tools[{at}]")
            for at, given in enumerate(self.tools)
            if not given.defer_loading or given.name in referenced
        ]

    def _thinking(self, last: Message) -> Thinking:
        effort = self.output_config.effort
        for turn in self.messages:
            if turn.role == "system":
                effort = turn.output_config.effort or effort
        if self.thinking is None:
            return Thinking(effort=effort) if effort else Thinking(enabled=False)
        kind = self.thinking.type
        enabled = last.role == "tool" if kind == "between_tools" else kind != "disabled"
        return Thinking(enabled, effort, self.thinking.budget_tokens)


class MessageBody(PromptBody, SamplingOptions):
    max_tokens: TokenCount = Field(description="0 only fills the cache.")
    stop_sequences: list[StopString] = Field([], max_length=64)
    stream: bool = False
    cache_salt: CacheSalt = ""

    @property
    def shows_thinking(self) -> bool:
        return self.thinking is None or self.thinking.display == "summarized"

    def request(self) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            prompt=self.conversation(),
            sampling=self,
            output=self.output(),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            cache_salt=self.cache_salt,
        )
