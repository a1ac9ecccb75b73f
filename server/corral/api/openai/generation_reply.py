"""The frame that the replies to chat and text completions share."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from corral.api.core.replies import event, warnings_field
from corral.api.core.requests.generation import GenerationBody
from corral.api.core.usage import StopType, Timings, timings
from corral.service import FinishCause, Generation, Update

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]

_FINISHES: dict[FinishCause, tuple[FinishReason, StopType]] = {
    "eos": ("stop", "eos"),
    "calls": ("tool_calls", "eos"),
    "word": ("stop", "word"),
    "limit": ("length", "limit"),
    "context": ("length", "limit"),
}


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
    warnings: NotRequired[list[str]]


def choice_frame(update: Update, body: GenerationBody) -> ChoiceFrame:
    frame: ChoiceFrame = {"index": update.choice, "finish_reason": None}
    if body.return_tokens:
        frame["tokens"] = update.tokens
    if update.finish:
        frame["finish_reason"], frame["stop_type"] = _FINISHES[update.finish]
        if update.stop_word is not None:
            frame["stopping_word"] = update.stop_word
        if update.dropped_tokens:
            frame["truncated"], frame["tokens_dropped"] = True, update.dropped_tokens
        if update.finish == "context":
            frame["context_full"] = True
    return frame


@dataclass(slots=True)
class Reply:
    """Wraps choices as one response, or as a stream of chunks."""

    generation: Generation
    body: GenerationBody
    id_prefix: str
    kind: str
    choice: Callable[[Update], object]
    opening: Iterable[object] = ()
    """The choices that a stream begins with."""

    async def whole(self) -> dict[str, Any]:
        head = self._head()
        choices = await self.generation.formatted(self.choice, await self.generation.fold())
        return {
            **head,
            "choices": choices,
            "usage": self._usage(),
            "timings": timings(self.generation),
            **warnings_field(self.generation.context),
        }

    async def stream(self) -> AsyncIterator[bytes]:
        with_usage = self.body.stream_options.include_usage
        head = {**self._head(), "usage": None} if with_usage else self._head()
        if first := [{**head, "choices": [each]} for each in self.opening]:
            first[0] |= warnings_field(self.generation.context)
            yield b"".join(map(event, first))
        async for updates in self.generation:
            shown = list(filter(self._shows, updates))
            choices = await self.generation.formatted(self.choice, shown)
            chunks = [{**head, "choices": [each]} for each in choices]
            if self.generation.finished:
                if with_usage:
                    chunks.append({**head, "choices": [], "usage": self._usage()})
                chunks[-1]["timings"] = timings(self.generation)
            yield b"".join(map(event, chunks))
        yield b"data: [DONE]\n\n"

    def _head(self) -> dict[str, object]:
        id_, now = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())
        return {"id": id_, "object": self.kind, "created": now, "model": self.generation.model}

    def _shows(self, update: Update) -> bool:
        return bool(update.parts or update.scored or update.finish or self.body.return_tokens)

    def _usage(self) -> Usage:
        usage = self.generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
