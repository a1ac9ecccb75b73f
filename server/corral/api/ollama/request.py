"""The bodies of chat and generate requests."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from corral.api.core import Unsupported
from corral.api.core.requests.chat import MOST_MESSAGES
from corral.api.core.requests.generation import Stops, TopLogprobs, stop_strings
from corral.api.core.requests.parts import Parsed, Part, Warn, media_part, messages_from
from corral.api.core.requests.reasoning import ReasoningOptions
from corral.api.core.requests.tools import MOST_TOOLS, EarlierCall, Schema
from corral.api.ollama.tools import GivenTool, GoBody
from corral.chat.conversation import Conversation, Message, OutputFormat, Role
from corral.config.durations import Duration
from corral.config.overflow import OverflowOptions
from corral.config.sampling import INT32_MAX, SamplingOptions
from corral.errors import InvalidRequest
from corral.protocol.values import Infill, Text
from corral.service import GenerationRequest

Images = Annotated[list[str], Field(description="In base64. They go before the text.")]

_UNTIL_CONTEXT_IS_FULL = -2
_LOAD_OPTIONS = frozenset(
    {
        "draft_num_predict",
        "embedding_only",
        "f16_kv",
        "logits_all",
        "low_vram",
        "main_gpu",
        "num_batch",
        "num_gpu",
        "num_thread",
        "numa",
        "use_mlock",
        "use_mmap",
        "vocab_only",
    }
)
"""How a model is loaded is the operator's choice, but front ends send these with every request."""


def _parts(images: Images, text: str, param: str) -> list[Part]:
    given = ((at, each) for at, each in enumerate(images) if each)
    return [*(media_part("image", each, f"{param}[{at}]") for at, each in given), text]


class Options(GoBody, SamplingOptions):
    inert = _LOAD_OPTIONS | {"penalize_newline", "tfs_z"}  # Ollama has dropped these two.

    num_ctx: int = Field(
        0, le=INT32_MAX, description="A limit, where `truncate` or `shift` forbids going past it."
    )
    num_keep: int | None = Field(None, ge=-1, le=2**24, description="A sliding model's `n_keep`.")
    num_predict: int = Field(
        0, ge=-2, le=INT32_MAX, description="0 is the model's limit, -1 none, and -2 the context."
    )
    stop: Stops = []

    @model_validator(mode="before")
    @classmethod
    def _take_whole_floats(cls, data: Any) -> Any:
        """Ollama reads every number as a float, so its clients may send `top_k: 40.0`."""
        if not isinstance(data, dict):
            return data
        return {k: int(v) if type(v) is float and v.is_integer() else v for k, v in data.items()}

    @field_validator("repeat_penalty", "typical_p", "dry_base", mode="before")
    @classmethod
    def _read_zero_as_unset(cls, value: object) -> object:
        """Go's structs send 0 for a setting that was not set, and 0 means nothing for these."""
        return None if value == 0 else value


class ModelBody(GoBody):
    inert = frozenset({"options", "runner"})

    model: str = Field("", description="Left out, it is the first that can do the job.")
    keep_alive: Duration | None = Field(
        None, description="How long the model stays once it is idle, unless it is pinned."
    )


class ReplyBody(ModelBody, ReasoningOptions):
    unsupported: ClassVar[Unsupported] = {"_debug_render_only": (False,)}

    stream: bool = True
    format: Literal["json"] | Schema | None = None
    shift: bool = Field(True, description="false ends the reply when the context is full.")
    truncate: bool = Field(True, description="false refuses a prompt that is over the context.")
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    options: Options = Options.model_validate({})

    @property
    def shifts(self) -> bool:
        return self.shift and self.options.num_predict != _UNTIL_CONTEXT_IS_FULL

    def request(self, prompt: Conversation | Infill | list[Text]) -> GenerationRequest:
        options = self.options
        return GenerationRequest(
            model=self.model,
            prompt=prompt,
            sampling=options,
            output=self._output(),
            max_tokens=max(options.num_predict, -1) or None,
            stop=stop_strings(options.stop),
            logprobs=self.top_logprobs if self.logprobs else None,
            overflow=self._overflow(),
            hides_reasoning=self.hides_reasoning,
        )

    def _overflow(self) -> OverflowOptions:
        if self.shifts and self.truncate:
            return OverflowOptions.model_validate({"n_keep": self.options.num_keep})
        return OverflowOptions.model_validate({"ctx_shift": False, "kv_window": 0})

    def _output(self) -> OutputFormat | None:
        if self.format and isinstance(self.format, dict):
            return OutputFormat("json", self.format, "format")
        return OutputFormat.json_object("format") if self.format else None


class OllamaMessage(GoBody):
    role: Role = "user"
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

    def parsed(self, param: str) -> Parsed:
        return Parsed.of(
            self.role,
            _parts(self.images, self.content, f"{param}.images"),
            name=self.tool_name,
            reasoning=self.thinking,
            calls=[each.call() for each in self.tool_calls],
            call_id=self.tool_call_id,
        )


class OllamaChatBody(ReplyBody):
    messages: list[OllamaMessage] = Field(
        [],
        max_length=MOST_MESSAGES,
        description="A last one by the assistant is continued. With none, nothing is generated.",
    )
    given_tools: list[GivenTool] = Field([], alias="tools", max_length=MOST_TOOLS)

    def conversation(self, warn: Warn) -> Conversation:
        history = (each.parsed(f"messages[{at}]") for at, each in enumerate(self.messages))
        messages = messages_from(history, warn)
        return Conversation(
            messages=messages,
            tools=[each.tool(f"tools[{at}]") for at, each in enumerate(self.given_tools)],
            reasoning=self.asked_reasoning(after_a_result=messages[-1].role == "tool"),
            continue_last=messages[-1].role == "assistant" and not messages[-1].calls,
        )


class GenerateBody(ReplyBody):
    unsupported: ClassVar[Unsupported] = {
        **ReplyBody.unsupported,
        "context": ([],),
        "template": ("",),
        **dict.fromkeys(("height", "steps", "width"), (0,)),
    }

    prompt: str = Field("", description="With no prompt, suffix or image, nothing is generated.")
    suffix: str = Field("", description="The text that is to follow the reply.")
    system: str = ""
    raw: bool = Field(False, description="Continues the prompt, without the chat template.")
    images: Images = []

    def source(self, can_chat: bool, warn: Warn) -> Conversation | Infill | list[Text]:
        templated = "system" if self.system else "images" if self.images else None
        if templated and (self.raw or self.suffix):
            message = f"{templated} cannot go without the chat template, as raw and suffix do."
            raise InvalidRequest(message, param=templated)
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if self.raw or not (can_chat or templated):
            return [self.prompt]
        system = [Message("system", self.system)] if self.system else []
        asked = messages_from([Parsed.of("user", _parts(self.images, self.prompt, "images"))], warn)
        return Conversation([*system, *asked], reasoning=self.asked_reasoning(after_a_result=False))
