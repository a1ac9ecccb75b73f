"""Anthropic's replies: a message, the events that build one, or an error."""

import uuid
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal, NotRequired, TypeAlias

from pydantic_core import from_json
from typing_extensions import TypedDict

from corral.api.core.packed_reasoning import pack_reasoning
from corral.api.core.replies import named_event
from corral.api.core.usage import Timings, timings
from corral.chat.conversation import ToolCall
from corral.chat.parser.reply import Call, ContentText, Part, ReasoningText
from corral.errors import CorralError
from corral.service import FinishCause, Generation, Update

Event: TypeAlias = dict[str, Any]
StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]

_STOP_REASONS: dict[FinishCause | None, StopReason] = {
    "eos": "end_turn",
    "calls": "tool_use",
    "word": "stop_sequence",
    "limit": "max_tokens",
    "context": "model_context_window_exceeded",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class OutputTokensDetails(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    """The prompt's size is `input_tokens` plus `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: NotRequired[OutputTokensDetails]


class Costs(TypedDict):
    usage: MessageUsage
    timings: Timings


class Stop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None
    tokens_dropped: NotRequired[int]


class AnthropicMessage(Stop):
    """With `stream`, the events from `message_start` to `message_stop` that build it."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    usage: MessageUsage
    timings: NotRequired[Timings]
    warnings: NotRequired[list[str]]


def error_body(error: CorralError, status: int) -> dict[str, object]:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class Reply:
    def __init__(self, generation: Generation, *, shows_reasoning: bool) -> None:
        self._generation = generation
        self._shows_reasoning = shows_reasoning
        self._index = -1
        self._open: type[Part] | None = None
        self._hidden: list[str] = []

    async def whole(self) -> AnthropicMessage:
        (update,) = await self._generation.fold()
        content = list(map(self._block, update.parts))
        return {**self._blank(), **_stop(update), "content": content, **self._costs()}

    async def stream(self) -> AsyncIterator[bytes]:
        yield named_event({"type": "message_start", "message": self._blank()})
        async for updates in self._generation if self._shows_reasoning else self._generation.kept():
            yield b"".join([named_event(e) for update in updates for e in self._events(update)])

    def _blank(self) -> AnthropicMessage:
        message: AnthropicMessage = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            # How much of the prompt is cached is not known until it has been read.
            "usage": {
                "input_tokens": self._generation.prompt_tokens,
                "cache_read_input_tokens": 0,
                "cache_creation_input_tokens": 0,
                "output_tokens": 0,
            },
        }
        if warnings := self._generation.context.warnings:
            message["warnings"] = warnings
        return message

    def _costs(self) -> Costs:
        return {"usage": self._usage(), "timings": timings(self._generation)}

    def _usage(self) -> MessageUsage:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _block(self, part: Part) -> dict[str, Any]:
        block = _empty_block(part)
        if isinstance(part, ContentText):
            return block | {"text": part.text}
        if isinstance(part, Call):
            return block | {"input": _input(part)}
        shown, hidden = (part.text, "") if self._shows_reasoning else ("", part.text)
        return block | {"thinking": shown, "signature": pack_reasoning(hidden)}

    def _events(self, update: Update) -> Iterator[Event]:
        for part in update.parts:
            if type(part) is not self._open or (type(part) is Call and part.opens):
                yield from self._close_block()
                self._index, self._open = self._index + 1, type(part)
                yield self._block_event("content_block_start", content_block=_empty_block(part))
            if isinstance(part, ContentText):
                yield self._delta(type="text_delta", text=part.text)
            elif isinstance(part, Call):
                yield self._delta(type="input_json_delta", partial_json=part.text)
            elif self._shows_reasoning:
                yield self._delta(type="thinking_delta", thinking=part.text)
            else:
                self._hidden.append(part.text)
        if update.finish:
            yield from self._close_block()
            yield {"type": "message_delta", "delta": _stop(update), **self._costs()}
            yield {"type": "message_stop"}

    def _close_block(self) -> Iterator[Event]:
        if self._open is ReasoningText:
            yield self._delta(
                type="signature_delta", signature=pack_reasoning("".join(self._hidden))
            )
            self._hidden.clear()
        if self._open:
            yield self._block_event("content_block_stop")

    def _delta(self, **delta: str) -> Event:
        return self._block_event("content_block_delta", delta=delta)

    def _block_event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "index": self._index, **fields}


def _empty_block(part: Part) -> dict[str, Any]:
    if isinstance(part, ContentText):
        return {"type": "text", "text": ""}
    if isinstance(part, Call):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _input(call: Call) -> object:
    """A call that was cut short keeps its whole values, as it does in the SDKs' streams."""
    try:
        return from_json(call.text, allow_partial=True)
    except ValueError:
        return dict(ToolCall.from_json(call.id, call.name, call.text).arguments)


def _stop(update: Update) -> Stop:
    stop: Stop = {"stop_reason": _STOP_REASONS[update.finish], "stop_sequence": update.stop_word}
    if update.dropped_tokens:
        stop["tokens_dropped"] = update.dropped_tokens
    return stop
