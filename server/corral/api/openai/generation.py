"""What chat completions and text completions share: most of the request, and the reply's frame."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.http import Body, Unsupported, event, status_of
from corral.api.openai.errors import error_body
from corral.api.openai.tools import ResponseFormat, Schema
from corral.chat.conversation import Conversation, OutputFormat
from corral.errors import CorralError, InvalidRequest
from corral.overflow_options import OverflowOptions
from corral.protocol import Infill, Text
from corral.sampling_options import INT32_MAX, SamplingOptions
from corral.service.generation import Finish, Generation, GenerationRequest, Update

StopString = Annotated[str, Field(max_length=1024)]
TopLogprobs = Annotated[int, Field(ge=0, le=100)]
FinishReason = Literal["stop", "length", "tool_calls", "function_call"]
StopType = Literal["eos", "word", "limit"]

_ENDINGS: dict[Finish, tuple[FinishReason, StopType]] = {
    "eos": ("stop", "eos"),
    "calls": ("tool_calls", "eos"),
    "word": ("stop", "word"),
    "limit": ("length", "limit"),
    "context": ("length", "limit"),
}


class AdapterScale(Body):
    inert = frozenset({"name", "path", "task_name", "prompt_prefix"})

    id: int
    scale: float = Field(1.0, ge=-100, le=100)


class PredictedText(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[PredictedText]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class StreamOptions(Body):
    inert = frozenset({"include_obfuscation"})

    include_usage: bool = False


class GenerationBody(Body, SamplingOptions, OverflowOptions):
    unsupported: ClassVar[Unsupported] = {
        "grammar_lazy": (False,),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "n_probs": (0,),
        "post_sampling_probs": (False,),
        "dynatemp_range": (0,),
        "min_keep": (0, 1),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
    }
    inert = frozenset({"user", "max_tokens", "n_predict"})

    model: str | None = Field(None, description="Left out, it is the first that can do the job.")
    max_tokens: int | None = Field(
        None,
        ge=-1,
        le=INT32_MAX,
        validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict"),
        description="Also `max_tokens`. -1 is no limit; 0 only fills the cache.",
    )
    n: int = Field(1, ge=1, le=128)
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_prompt: bool = Field(True, description="false computes the prompt afresh.")
    cache_salt: str = Field(
        "", max_length=1024, description="Only requests with the same salt share cached prefixes."
    )
    lora: list[AdapterScale] | None = Field(None, description="Adapters that it omits are off.")
    id_slot: int = Field(-1, ge=-1, le=255, description="The label for `POST /slots/{id_slot}`.")
    prediction: Prediction | None = Field(
        None, description="Speeds up a reply that is much like it."
    )
    return_tokens: bool = Field(False, description="Adds the generated token ids to each choice.")
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = Field(None, description="The same as a `response_format`.")
    grammar: str = Field("", description="GBNF, or llguidance's Lark.")
    regex: str = Field("", description="The whole answer must match it.")
    choices: Annotated[list[str], Field(min_length=1, max_length=10_000)] | None = Field(
        None, description="The answer must be one of these."
    )

    def output(self) -> OutputFormat | None:
        asked = [
            self.response_format.output() if self.response_format else None,
            None
            if self.json_schema is None
            else OutputFormat("json", self.json_schema, "json_schema"),
            OutputFormat("gbnf", self.grammar, "grammar") if self.grammar else None,
            OutputFormat("regex", self.regex, "regex") if self.regex else None,
            OutputFormat("choice", self.choices, "choices") if self.choices else None,
        ]
        first, second, *_ = *filter(None, asked), None, None
        if first and second:
            message = f"{first.param} and {second.param} cannot both be enforced. Give one."
            raise InvalidRequest(message, param=second.param)
        return first

    def request(
        self,
        prompt: Conversation | Infill | list[Text],
        *,
        logprobs: int | None,
        echo: bool = False,
    ) -> GenerationRequest:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return GenerationRequest(
            model=self.model,
            prompt=prompt,
            sampling=self,
            output=self.output(),
            n=self.n,
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            stop=tuple(word for word in stop if word),
            logprobs=logprobs,
            echo=echo,
            cache_prompt=self.cache_prompt,
            cache_salt=self.cache_salt,
            overflow=self,
            lora=None if self.lora is None else [(each.id, each.scale) for each in self.lora],
            slot=max(self.id_slot, 0),
            prediction=self.prediction.text if self.prediction else "",
        )


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int
    time_to_first_token_ms: float
    total_time_ms: float


class ChoiceFrame(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_type: NotRequired[StopType]
    stopping_word: NotRequired[str]
    context_full: NotRequired[bool]
    truncated: NotRequired[bool]
    tokens_dropped: NotRequired[int]
    tokens: NotRequired[list[int]]


class ReplyFrame(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage
    timings: Timings


def choice_frame(update: Update, body: GenerationBody) -> ChoiceFrame:
    frame: ChoiceFrame = {"index": update.choice, "finish_reason": None}
    if body.return_tokens:
        frame["tokens"] = update.tokens
    if update.finish:
        frame["finish_reason"], frame["stop_type"] = _ENDINGS[update.finish]
        if update.stop_word is not None:
            frame["stopping_word"] = update.stop_word
        if update.dropped_tokens:
            frame["truncated"], frame["tokens_dropped"] = True, update.dropped_tokens
        if update.finish == "context":
            frame["context_full"] = True
    return frame


def token_text(piece: bytes) -> str:
    """A token that is part of a character is written as OpenAI writes it, `bytes:\\xf0\\x9f`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class Reply:
    """Wraps choices as one response, or as a stream of chunks."""

    def __init__(
        self, generation: Generation, body: GenerationBody, prefix: str, kind: str
    ) -> None:
        self._generation = generation
        self._body = body
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": generation.model,
        }

    async def whole(self, choice: Callable[[Update], object]) -> dict[str, Any]:
        choices = list(map(choice, await self._generation.fold()))
        return {
            **self._head,
            "choices": choices,
            "usage": self._usage(),
            "timings": timings(self._generation),
        }

    async def stream(
        self, choice: Callable[[Update], object], opening: Iterable[object] = ()
    ) -> AsyncIterator[bytes]:
        with_usage = self._body.stream_options.include_usage
        head = {**self._head, "usage": None} if with_usage else self._head
        if first := b"".join(event({**head, "choices": [each]}) for each in opening):
            yield first
        try:
            async for updates in self._generation:
                chunks = [{**head, "choices": [choice(u)]} for u in updates if self._shows(u)]
                if self._generation.finished:
                    if with_usage:
                        chunks.append({**head, "choices": [], "usage": self._usage()})
                    chunks[-1]["timings"] = timings(self._generation)
                yield b"".join(map(event, chunks))
        except CorralError as error:
            yield event(error_body(error, status_of(error)))
        else:
            yield b"data: [DONE]\n\n"

    def _shows(self, update: Update) -> bool:
        return bool(update.parts or update.scored or update.finish or self._body.return_tokens)

    def _usage(self) -> Usage:
        usage = self._generation.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def timings(generation: Generation) -> Timings:
    usage = generation.usage()
    computed = usage.prompt_tokens - usage.cached_tokens
    # A choice's first token comes from its prompt's last step, and is timed with the prompt.
    stepped = usage.completion_tokens - generation.choices
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": usage.prompt_ms,
        "prompt_per_token_ms": usage.prompt_ms / computed,
        "prompt_per_second": 1e3 * computed / usage.prompt_ms,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": usage.generation_ms,
        "predicted_per_token_ms": usage.generation_ms / stepped if stepped > 0 else 0.0,
        "predicted_per_second": 1e3 * stepped / usage.generation_ms if stepped > 0 else 0.0,
        "draft_n": usage.drafted_tokens,
        "draft_n_accepted": usage.accepted_tokens,
        "time_to_first_token_ms": usage.first_token_ms,
        "total_time_ms": usage.total_ms,
    }
