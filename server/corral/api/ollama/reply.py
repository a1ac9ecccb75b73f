"""A generation as one of Ollama's responses, or as a line for each piece of it."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NotRequired, TypeAlias

import msgspec
from typing_extensions import TypedDict

from corral.api.core.errors import status_of
from corral.api.core.logprobs import TokenLogprob, token_logprobs
from corral.api.core.replies import EventStream, warnings_field
from corral.chat.parser.reply import Call, join_parts
from corral.errors import CorralError
from corral.service import Generation, RequestContext, Update

Fields: TypeAlias = dict[str, object]
Layout: TypeAlias = Callable[[str, Fields], Fields]
"""Puts the content, and any reasoning and tool calls, where a route's reply has them."""

_NS_IN_MS = 1_000_000
encode_lines = msgspec.json.Encoder().encode_lines


class ResponseFrame(TypedDict):
    model: str
    created_at: datetime
    done: bool
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    logprobs: NotRequired[list[TokenLogprob]]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_count: NotRequired[int]
    prompt_eval_cached_count: NotRequired[int]
    prompt_eval_duration: NotRequired[int]
    eval_count: NotRequired[int]
    eval_duration: NotRequired[int]
    tokens_dropped: NotRequired[int]
    warnings: NotRequired[list[str]]


class OllamaReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]


class ChatResponse(ResponseFrame):
    """With `stream`, a line for each piece. The last is `done`, and has the counts."""

    message: OllamaReplyMessage


class GenerateResponse(ResponseFrame):
    """With `stream`, a line for each piece. The last is `done`, and has the counts."""

    response: str
    thinking: NotRequired[str]


def as_message(content: str, more: Fields) -> Fields:
    return {"message": {"role": "assistant", "content": content, **more}}


def as_response(content: str, more: Fields) -> Fields:
    return {"response": content, **more}


def waited_ns(context: RequestContext) -> int:
    """The time since the request arrived. Once its model is ready, this is `load_duration`."""
    return round(context.seconds * 1e3 * _NS_IN_MS)


def error_body(error: CorralError, status: int) -> object:
    return {"error": error.message}


class LineStream(EventStream):
    media_type = "application/x-ndjson"
    keep_alive = b" "
    """A reader of JSON lines knows no comments, but passes over space ahead of a value."""

    def __init__(self, lines: AsyncIterator[bytes]) -> None:
        super().__init__(lines, lambda error: encode_lines([error_body(error, status_of(error))]))


STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {LineStream.media_type: {}}}}
"""The `responses` of a route that can answer with a `LineStream`."""


class Loaded:
    """The answer to a request that asks for no text."""

    def __init__(self, model: str, layout: Layout, reason: str) -> None:
        self._fields = _frame(model, layout("", {})) | {"done": True, "done_reason": reason}

    async def whole(self) -> Fields:
        return self._fields

    async def stream(self) -> AsyncIterator[bytes]:
        yield encode_lines([self._fields])


class Reply:
    def __init__(self, generation: Generation, model: str, layout: Layout) -> None:
        self._generation = generation
        self._model = model
        self._layout = layout
        self._call: list[Call] = []
        """The parts so far of the call in progress. Ollama's clients take only whole ones."""

    async def whole(self) -> Fields:
        (update,) = await self._generation.fold()
        (piece,) = await self._generation.formatted(self._piece, [update])
        return (piece or self._blank()) | self._finish_fields(update)

    async def stream(self) -> AsyncIterator[bytes]:
        async for updates in self._generation:
            lines = list(filter(None, await self._generation.formatted(self._piece, updates)))
            if updates[-1].finish:
                # Some clients read nothing but the counts from the last line.
                lines.append(self._blank() | self._finish_fields(updates[-1]))
            yield encode_lines(lines)

    def _blank(self) -> Fields:
        return _frame(self._model, self._layout("", {}))

    def _piece(self, update: Update) -> Fields | None:
        content = update.content
        more: Fields = {}
        if reasoning := update.reasoning:
            more["thinking"] = reasoning
        if calls := list(self._whole_calls(update)):
            more["tool_calls"] = calls
        if not (content or more or update.scored):
            return None
        piece = _frame(self._model, self._layout(content, more))
        if update.scored:
            piece["logprobs"] = token_logprobs(update.scored)
        return piece

    def _whole_calls(self, update: Update) -> Iterator[Fields]:
        for part in update.calls:
            if part.opens:
                yield from self._end_call()
            self._call.append(part)
        if update.finish:
            yield from self._end_call()

    def _end_call(self) -> Iterator[Fields]:
        parts, self._call = self._call, []
        for call in join_parts(parts):
            assert isinstance(call, Call)
            # Clients run every call that they are given, so one that was cut short is left out.
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(call.text, type=msgspec.Raw)
                function = {"index": call.index, "name": call.name, "arguments": arguments}
                yield {"id": call.id, "function": function}

    def _finish_fields(self, update: Update) -> Fields:
        usage = self._generation.usage
        return {
            "done": True,
            "done_reason": "length" if update.finish in ("limit", "context") else "stop",
            "total_duration": round(usage.total_ms * _NS_IN_MS),
            "load_duration": round(usage.phases.load_ms * _NS_IN_MS),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": round(usage.phases.prompt_ms * _NS_IN_MS),
            "eval_count": usage.completion_tokens,
            "eval_duration": round(usage.phases.generation_ms * _NS_IN_MS),
            **({"tokens_dropped": update.dropped_tokens} if update.dropped_tokens else {}),
            **warnings_field(self._generation.context),
        }


def _frame(model: str, fields: Fields) -> Fields:
    return {"model": model, "created_at": datetime.now(UTC), **fields, "done": False}
