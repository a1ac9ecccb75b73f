"""One generation as a response: whole, or as a stream of events."""

import logging
import time
from collections.abc import AsyncIterator, Iterable
from itertools import count

from corral.api.core.errors import error_body, status_of
from corral.api.core.replies import named_event, warnings_field
from corral.api.core.usage import timings
from corral.api.openai.responses.forms import Object
from corral.api.openai.responses.history import History
from corral.api.openai.responses.items import new_id
from corral.api.openai.responses.output import ItemStatus, Output
from corral.api.openai.responses.request import ResponseBody
from corral.api.openai.responses.shapes import Usage
from corral.api.openai.responses.tools import Toolbox
from corral.errors import CorralError, Unavailable
from corral.service import Generation, Update

_FAILURE_CODES = {429: "rate_limit_exceeded", 400: "invalid_prompt"}

_log = logging.getLogger(__name__)


class Reply:
    """A reply is made before its generation, because a stream can fail before that begins."""

    _generation: Generation

    def __init__(self, body: ResponseBody, history: History) -> None:
        self._body = body
        body.store &= history.keeps_responses
        self._history, self._context = history, history.context
        packed = "reasoning.encrypted_content" in body.include
        self._output = Output(summarized=body.reasoning.summarized, packed=packed)
        self._status: ItemStatus = "in_progress"
        self._dropped_tokens = 0
        self._numbers = count()
        self._begun: Object = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": body.model or "",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    async def begin(self, generation: Generation, toolbox: Toolbox) -> None:
        self._generation, self._output.offers = generation, toolbox.offers
        settings = await self._context.offload(self._body.echo)
        self._begun |= {"model": generation.model, **settings, **warnings_field(self._context)}

    async def whole(self) -> Object:
        async for updates in self._generation.kept():
            self._advance(updates)
        return await self._conclude()

    async def stream(self) -> AsyncIterator[bytes]:
        """An event that holds the response or all of a text can be large, so each goes alone."""
        for kind in ("response.created", "response.in_progress"):
            first = {"type": kind, "response": self._begun}
            yield await self._context.offload(self._encode, [first])
        async for updates in self._generation.kept():
            events = self._advance(updates)
            if not self._generation.finished:
                yield self._encode(events)
        for event in events:
            yield await self._context.offload(self._encode, [event])
        last = {"type": f"response.{self._status}", "response": await self._conclude()}
        yield await self._context.offload(self._encode, [last])

    def failure(self, error: CorralError) -> bytes:
        # No event says that the open item is done: an agent would run half a call.
        self._output.close("incomplete")
        detail = error_body(error, status := status_of(error))["error"]
        # Codex compacts its history when it finds this code.
        overflow = error.code == "context_length_exceeded"
        code = error.code if overflow else _FAILURE_CODES.get(status, "server_error")
        failed = self._body.echo() | self._ended("failed")
        failed |= {"error": {"code": code, "message": error.message}, "store": False}
        # OpenAI documents flat fields, but its SDKs raise only if they find `error`.
        flat = {**detail, "type": "error", "error": detail}
        return self._encode([flat, {"type": "response.failed", "response": failed}])

    def _advance(self, updates: list[Update]) -> list[Object]:
        events = [event for update in updates for event in self._output.add(update)]
        if finish := updates[-1].finish:
            self._status = "incomplete" if finish in ("limit", "context") else "completed"
            self._dropped_tokens = updates[-1].dropped_tokens
            events += self._output.close(self._status)
        return events

    async def _conclude(self) -> Object:
        """Stores the response first, so that a client which has seen it can build on it."""
        response = self._ended(self._status) | {"usage": self._usage()}
        response["timings"] = timings(self._generation)
        if self._status == "completed":
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._dropped_tokens:
            response["tokens_dropped"] = self._dropped_tokens
        if self._body.store:
            try:
                await self._history.record(response, self._body.items())
            except Unavailable:
                _log.error("Sending %s with store: false, as it was not stored", response["id"])
                response["store"] = False
        return response

    def _ended(self, status: str) -> Object:
        return {**self._begun, "status": status, "output": self._output.items}

    def _usage(self) -> Usage:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _encode(self, events: Iterable[Object]) -> bytes:
        numbered = ({**event, "sequence_number": next(self._numbers)} for event in events)
        return b"".join(map(named_event, numbered))
