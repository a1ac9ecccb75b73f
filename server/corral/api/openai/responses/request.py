"""The body of a request for a response."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from corral.api.core import Body, Unsupported
from corral.api.core.requests.chat import MOST_MESSAGES
from corral.api.core.requests.generation import SPELLINGS, CacheSalt, GenerationBody, TopLogprobs
from corral.api.core.requests.parts import Warn
from corral.api.core.requests.reasoning import ReasoningOptions, Verbosity, with_verbosity
from corral.api.core.requests.tools import Schema
from corral.api.openai.responses.forms import Object, as_json
from corral.api.openai.responses.items import Item, MessageItem, SettingsItem, ToolsItem
from corral.api.openai.responses.messages import messages_of
from corral.api.openai.responses.tools import GivenChoice, GivenTools, HostedTool, Toolbox
from corral.chat.conversation import Conversation, Message, OutputFormat
from corral.config.sampling import INT32_MAX, SamplingOptions
from corral.errors import InvalidRequest
from corral.service import GenerationRequest

_OF_CHAT_COMPLETIONS = (
    "choices",
    "grammar",
    "json_schema",
    "max_completion_tokens",
    "max_tokens",
    "messages",
    "regex",
    "response_format",
)

_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def output(self) -> OutputFormat | None:
        return None if self.type == "text" else OutputFormat.json_object("text.format")


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = Field(None, description="The schema is enforced either way.")

    def output(self) -> OutputFormat:
        return OutputFormat("json", self.json_schema, "text.format")


class TextOptions(Body):
    format: SchemaFormat | PlainFormat = Field(
        default=PlainFormat(type="text"), discriminator="type"
    )
    verbosity: Verbosity = "medium"


class CacheOptions(Body):
    unsupported: ClassVar[Unsupported] = {"prewarm": (False,)}
    inert = frozenset({"comparison_response_id", "mode", "ttl"})


class PromptBody(ReasoningOptions):
    """The fields of a request that decide its prompt."""

    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "conversation": (),
        "personality": (),
        "prompt": (),
    }
    inert = frozenset({"access_programs"})

    model: str | None = Field(None, description="Left out, it is the first that can chat.")
    input: str | Annotated[list[Item], Field(max_length=MOST_MESSAGES)] = []
    instructions: str | None = Field(None, description="Not carried over to the next response.")
    previous_response_id: str | None = Field(None, max_length=512)
    tools: GivenTools = []
    tool_choice: GivenChoice = "auto"
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    verbosity: Verbosity | None = Field(None, description="The same as `text.verbosity`.")
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="`auto` drops the oldest turns of a conversation that is too long."
    )
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")

    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input

    def conversation_of(self, items: Sequence[Item], warn: Warn) -> tuple[Conversation, Toolbox]:
        """`items` are all that the reply follows, stored ones included."""
        toolbox = Toolbox(self.tools, [item.tools for item in items if isinstance(item, ToolsItem)])
        messages = messages_of(items, warn)
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise InvalidRequest("input holds no message to reply to.", param="input")
        effort, verbosity = None, self.verbosity or self.text.verbosity
        for update in (item for item in items if isinstance(item, SettingsItem)):
            effort = update.reasoning.effort or effort
            verbosity = update.text.verbosity or verbosity
        conversation = Conversation(
            messages=with_verbosity(messages, verbosity),
            tools=[offer.tool for offer in toolbox.offers.values()],
            tool_choice=toolbox.choice(self.tool_choice, self.parallel_tool_calls),
            reasoning=self.asked_reasoning(
                after_a_result=messages[-1].role == "tool", effort=effort
            ),
            variables=self.chat_template_kwargs,
        )
        return conversation, toolbox


class ResponseBody(PromptBody, SamplingOptions):
    unsupported = {
        **GenerationBody.unsupported,
        **PromptBody.unsupported,
        **dict.fromkeys((*_OF_CHAT_COMPLETIONS, *SPELLINGS), ()),
        "background": (False,),
        "context_management": ([],),
        "ctx_shift": (),
        "kv_window": (),
        "lora": (),
        "moderation": (),
        "n": (1,),
        "stop": ([],),
    }
    inert = PromptBody.inert | {
        "background_options",
        "client_metadata",
        "image",
        "max_tool_calls",  # It counts only calls of hosted tools.
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "stream_options",
        "user",
    }

    max_output_tokens: int | None = Field(None, ge=1, le=INT32_MAX)
    stream: bool = False
    store: bool = True
    include: list[str] = []
    top_logprobs: TopLogprobs = 0
    metadata: _Metadata = Field({}, max_length=16)
    prompt_cache_options: CacheOptions | None = None
    cache_prompt: bool = Field(True, description="false computes the prompt afresh.")
    cache_salt: CacheSalt = ""

    def request(self, conversation: Conversation) -> GenerationRequest:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return GenerationRequest(
            model=self.model,
            prompt=conversation,
            sampling=self,
            output=self.text.format.output(),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if scored else None,
            cache_scope=self.cache_salt if self.cache_prompt else None,
            hides_reasoning=self.hides_reasoning,
        )

    def echo(self) -> Object:
        """The settings that a response repeats."""
        return {
            "background": False,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "previous_response_id": self.previous_response_id,
            "reasoning": {"effort": self.reasoning.effort, "summary": self.reasoning.summary},
            "store": self.store,
            "temperature": self.temperature,
            "text": as_json(self.text),
            "tool_choice": as_json(self.tool_choice),
            "tools": as_json([tool for tool in self.tools if not isinstance(tool, HostedTool)]),
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
            "truncation": self.truncation,
        }
