"""The body of a chat completion request."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, AliasPath, Field

from corral.api.core.requests import tools
from corral.api.core.requests.chat_messages import ChatMessage
from corral.api.core.requests.generation import GenerationBody, TopLogprobs
from corral.api.core.requests.parts import Warn, messages_from
from corral.api.core.requests.reasoning import ReasoningOptions, Verbosity, with_verbosity
from corral.chat.conversation import Conversation, ToolChoice
from corral.errors import InvalidRequest
from corral.service import Service

MOST_MESSAGES = 16_384

_SHOWN: dict[str, Literal["inline", "both"]] = {
    "none": "inline",
    "raw": "inline",
    "deepseek-legacy": "both",
}


class ChatBody(GenerationBody, ReasoningOptions):
    unsupported = {
        **GenerationBody.unsupported,
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "web_search_options": (),
        "chat_template": (),
    }
    inert = GenerationBody.inert | {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
    }

    messages: list[ChatMessage] = Field(
        min_length=1,
        max_length=MOST_MESSAGES,
        description="A last message by the assistant is continued.",
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    given_tools: list[tools.FunctionTool | tools.CustomTool] = Field(
        default_factory=list, alias="tools", max_length=tools.MOST_TOOLS
    )
    tool_choice: tools.GivenChoice = "auto"
    parallel_tool_calls: bool | None = None
    functions: list[tools.Function] = Field(default_factory=list, max_length=tools.MOST_TOOLS)
    function_call: Literal["auto", "none"] | tools.Named = "auto"
    reasoning_format: Literal[
        "auto", "deepseek", "parsed", "none", "raw", "deepseek-legacy", "hidden"
    ] = Field(
        "auto", description="`none` leaves reasoning in the content; `deepseek-legacy` does both."
    )
    verbosity: Verbosity = Field(
        "medium", validation_alias=AliasChoices("verbosity", AliasPath("text", "verbosity"))
    )
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict,
        validation_alias=AliasChoices("chat_template_kwargs", "chat_template_args"),
        description="More variables for the template.",
    )

    @property
    def hides_reasoning(self) -> bool:
        return self.reasoning_format == "hidden" or super().hides_reasoning

    def conversation(self, warn: Warn) -> Conversation:
        messages = messages_from((each.parsed(at) for at, each in enumerate(self.messages)), warn)
        last, continues = messages[-1], self.continue_final_message
        if continues is None:
            continues = self.add_generation_prompt and last.role == "assistant" and not last.calls
        asked = self.asked_reasoning(after_a_result=last.role == "tool")
        if self.reasoning_format in _SHOWN and not self.hides_reasoning:
            asked = replace(asked, shown=_SHOWN[self.reasoning_format])
        return Conversation(
            messages=with_verbosity(messages, self.verbosity),
            tools=[each.tool(f"tools[{at}]") for at, each in enumerate(self.given_tools)]
            + [each.tool(f"functions[{at}]") for at, each in enumerate(self.functions)],
            tool_choice=self._tool_choice(),
            reasoning=asked,
            continue_last=continues,
            add_generation_prompt=self.add_generation_prompt,
            variables=self.chat_template_kwargs,
        )

    async def prompt_tokens(self, service: Service) -> list[int]:
        conversation = await service.context.offload(self.conversation, service.context.warn)
        return await service.prompt_tokens(self.model, conversation)

    def _tool_choice(self) -> ToolChoice:
        if not self.functions:
            return tools.tool_choice(self.tool_choice, self.parallel_tool_calls)
        if self.given_tools:
            raise InvalidRequest("Give tools or functions, not both.", param="functions")
        if isinstance(self.function_call, str):
            return ToolChoice(self.function_call, parallel=False)
        return ToolChoice.named(self.function_call.name)
