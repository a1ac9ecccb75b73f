"""The bodies of chat and generate requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from corral.api.http import Body, Unsupported
from corral.api.ollama.tools import EarlierCall, GivenTool
from corral.api.openai.chat_request import MOST_MESSAGES
from corral.api.openai.generation import StopString, TopLogprobs
from corral.api.openai.tools import MOST_TOOLS, Schema
from corral.chat.conversation import Conversation, Effort, Message, OutputFormat, Role, Thinking
from corral.errors import InvalidRequest
from corral.protocol import Infill, Text
from corral.sampling_options import INT32_MAX, SamplingOptions
from corral.service.generation import GenerationRequest


def _refuse_images(images: list[Any]) -> list[Any]:
    if images:
        raise ValueError("Images are not supported by this server. Send text")
    return images


Images = Annotated[list[Any], AfterValidator(_refuse_images), Field(description="Refused.")]

_LOAD_OPTIONS = frozenset(
    {
        "draft_num_predict",
        "embedding_only",
        "f16_kv",
        "logits_all",
        "low_vram",
        "main_gpu",
        "num_batch",
        "num_ctx",
        "num_gpu",
        "num_thread",
        "numa",
        "use_mlock",
        "use_mmap",
        "vocab_only",
    }
)
"""How a model is loaded is the operator's choice, but front ends send these with every request."""


class Options(Body, SamplingOptions):
    # num_keep steers context shifting, which never happens. Ollama has dropped the other two.
    inert = _LOAD_OPTIONS | {"num_keep", "penalize_newline", "tfs_z"}

    num_predict: int = Field(-1, ge=-2, le=INT32_MAX, description="-1 and -2 are no limit.")
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = []

    @model_validator(mode="before")
    @classmethod
    def _take_whole_floats(cls, data: Any) -> Any:
        """Ollama reads every number as a float, so its clients may send `top_k: 40.0`."""
        if not isinstance(data, dict):
            return data
        return {k: int(v) if type(v) is float and v.is_integer() else v for k, v in data.items()}


class ModelBody(Body):
    inert = frozenset({"keep_alive", "options", "runner"})

    model: str = Field("", description="Left out, it is the first that can do the job.")


class ReplyBody(ModelBody):
    unsupported: ClassVar[Unsupported] = {"_debug_render_only": (False,)}
    # These two matter only to a prompt that does not fit, and that is refused.
    inert = ModelBody.inert | {"shift", "truncate"}

    stream: bool = True
    format: Literal["", "json"] | Schema = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    options: Options = Options.model_validate({})

    def request(self, model: str, prompt: Conversation | Infill | list[Text]) -> GenerationRequest:
        options = self.options
        stop = [options.stop] if isinstance(options.stop, str) else options.stop
        return GenerationRequest(
            model=model,
            prompt=prompt,
            sampling=options,
            output=self._output(),
            max_tokens=None if options.num_predict < 0 else options.num_predict,
            stop=tuple(filter(None, stop)),
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def _output(self) -> OutputFormat | None:
        if isinstance(self.format, dict):
            return OutputFormat("json", self.format, "format")
        return OutputFormat.json_object("format") if self.format else None

    def _thinking(self) -> Thinking:
        return Thinking(effort=self.think) if isinstance(self.think, str) else Thinking(self.think)


class OllamaMessage(Body):
    role: Role
    content: str = ""
    thinking: str = ""
    images: Images = []
    tool_calls: list[EarlierCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    @field_validator("role", mode="before")
    @classmethod
    def _ignore_case(cls, role: Any) -> Any:
        return role.lower() if isinstance(role, str) else role

    def message(self) -> Message:
        calls = [each.call() for each in self.tool_calls]
        name = self.tool_name or None
        return Message(
            self.role, self.content, name, self.thinking, calls, self.tool_call_id or None
        )


class OllamaChatBody(ReplyBody):
    messages: list[OllamaMessage] = Field(
        [],
        max_length=MOST_MESSAGES,
        description="A last one by the assistant is continued. With none, nothing is generated.",
    )
    given_tools: list[GivenTool] = Field([], alias="tools", max_length=MOST_TOOLS)

    def conversation(self) -> Conversation:
        messages = [each.message() for each in self.messages]
        return Conversation(
            messages=messages,
            tools=[each.tool(f"tools[{at}]") for at, each in enumerate(self.given_tools)],
            thinking=self._thinking(),
            continue_last=messages[-1].role == "assistant" and not messages[-1].calls,
        )


class GenerateBody(ReplyBody):
    unsupported: ClassVar[Unsupported] = {
        **ReplyBody.unsupported,
        "context": ([],),
        "template": ("",),
        **dict.fromkeys(("height", "steps", "width"), (0,)),
    }

    prompt: str = Field("", description="With no prompt and no suffix, nothing is generated.")
    suffix: str = Field("", description="The text that is to follow the reply.")
    system: str = ""
    raw: bool = Field(False, description="Continues the prompt, without the chat template.")
    images: Images = []

    def source(self, *, can_chat: bool) -> Conversation | Infill | list[Text]:
        if self.system and (self.raw or self.suffix):
            message = "system needs the chat template, which raw and suffix do without."
            raise InvalidRequest(message, param="system")
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if self.raw or not (can_chat or self.system):
            return [self.prompt]
        system = [Message("system", self.system)] if self.system else []
        return Conversation([*system, Message("user", self.prompt)], thinking=self._thinking())
