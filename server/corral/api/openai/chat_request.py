"""The body of a chat completion request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from corral.api.http import Body, Unsupported
from corral.api.media import media_from
from corral.api.openai import tools
from corral.api.openai.generation_request import GenerationBody, TopLogprobs
from corral.chat.conversation import Conversation, Effort, Message, Role, Thinking, ToolChoice
from corral.errors import InvalidRequest
from corral.protocol import Media
from corral.sampling_options import INT32_MAX

MOST_MESSAGES = 16_384

_SHOWN: dict[str, Literal["inline", "both"]] = {"none": "inline", "deepseek-legacy": "both"}


class TextPart(Body):
    inert = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Address(Body):
    inert = frozenset({"detail", "format"})

    url: str


class ImagePart(Body):
    inert = TextPart.inert

    type: Literal["image_url"]
    image_url: Address | str


class Sound(Body):
    inert = frozenset({"format"})

    data: str = Field(validation_alias=AliasChoices("data", "url"))


class AudioPart(Body):
    type: Literal["input_audio"]
    input_audio: Sound


Part = Annotated[TextPart | RefusalPart | ImagePart | AudioPart, Field(discriminator="type")]


def _read_part(part: Part, param: str) -> str | Media:
    if isinstance(part, ImagePart):
        given = part.image_url
        return media_from("image", given if isinstance(given, str) else given.url, param)
    return (
        media_from("audio", part.input_audio.data, param)
        if isinstance(part, AudioPart)
        else part.text
    )


class ChatMessage(Body):
    unsupported: ClassVar[Unsupported] = {"audio": ()}
    inert = frozenset({"annotations", "cache_control", "parsed", "reasoning"})

    role: Role | Literal["function"]
    content: str | list[Part] | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str = Field(
        "", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[tools.EarlierFunctionCall | tools.EarlierCustomCall] = []
    function_call: tools.FunctionCall | None = None
    tool_call_id: str | None = None

    def message(self, index: int) -> Message:
        if self.content is None and self.role in ("system", "developer", "user"):
            param = f"messages[{index}].content"
            raise InvalidRequest(f"{param}: Field required.", param=param)
        content, param = self.content or self.refusal, f"messages[{index}].content"
        parts = (
            [content]
            if isinstance(content, str)
            else [_read_part(part, f"{param}[{at}]") for at, part in enumerate(content)]
        )
        calls = [each.call() for each in self.tool_calls]
        return Message.of(
            "tool" if self.role == "function" else self.role,
            parts,
            name=self.name,
            reasoning=self.reasoning_content,
            calls=[*calls, self.function_call.call("")] if self.function_call else calls,
            call_id=self.tool_call_id,
        )


class ChatBody(GenerationBody):
    unsupported = {
        **GenerationBody.unsupported,
        "verbosity": ("medium",),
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
        [], alias="tools", max_length=tools.MOST_TOOLS
    )
    tool_choice: tools.GivenChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[tools.Function] = Field([], max_length=tools.MOST_TOOLS)
    function_call: Literal["auto", "none"] | tools.Named = "auto"
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None
    reasoning_format: Literal["auto", "deepseek", "none", "deepseek-legacy"] = Field(
        "auto", description="`none` leaves reasoning in the content; `deepseek-legacy` does both."
    )
    reasoning_budget_tokens: int = Field(
        -1,
        ge=-1,
        le=INT32_MAX,
        validation_alias=AliasChoices("reasoning_budget_tokens", "thinking_budget_tokens"),
    )
    reasoning_budget_message: str = Field(
        "",
        max_length=4096,
        validation_alias=AliasChoices("reasoning_budget_message", "thinking_budget_message"),
    )
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")

    def conversation(self) -> Conversation:
        messages = [each.message(index) for index, each in enumerate(self.messages)]
        continues = self.continue_final_message
        if continues is None:
            last = messages[-1]
            continues = self.add_generation_prompt and last.role == "assistant" and not last.calls
        budget = self.reasoning_budget_tokens
        return Conversation(
            messages=messages,
            tools=[each.tool(f"tools[{at}]") for at, each in enumerate(self.given_tools)]
            + [each.tool(f"functions[{at}]") for at, each in enumerate(self.functions)],
            tool_choice=self._tool_choice(),
            thinking=Thinking(
                enabled=self.enable_thinking,
                effort=self.reasoning_effort,
                budget=None if budget < 0 else budget,
                budget_message=self.reasoning_budget_message,
                shown=_SHOWN.get(self.reasoning_format, "apart"),
            ),
            continue_last=continues,
            add_generation_prompt=self.add_generation_prompt,
            variables=self.chat_template_kwargs,
        )

    def _tool_choice(self) -> ToolChoice:
        if not self.functions:
            return tools.tool_choice(self.tool_choice, self.parallel_tool_calls)
        if self.given_tools:
            raise InvalidRequest("Give tools or functions, not both.", param="functions")
        if isinstance(self.function_call, str):
            return ToolChoice(self.function_call, parallel=False)
        return ToolChoice.named(self.function_call.name)
