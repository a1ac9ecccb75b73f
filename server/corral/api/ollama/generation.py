"""`/api/chat` and `/api/generate`."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from corral.api.core.access import Access
from corral.api.core.replies import EventStream, JsonRoute, TheService, respond
from corral.api.ollama.context import within_context
from corral.api.ollama.reply import (
    ChatResponse,
    GenerateResponse,
    Loaded,
    Reply,
    Wording,
    as_message,
    as_response,
    error_line,
)
from corral.api.ollama.request import GenerateBody, OllamaChatBody, ReplyBody
from corral.pool.model import ServedModel
from corral.service.generation import GenerationRequest
from corral.service.service import Service
from corral.service.threads import aside_if_large

router = APIRouter(route_class=JsonRoute)


class LineStream(EventStream):
    media_type = "application/x-ndjson"
    keep_alive = b" "
    """A reader of JSON lines knows no comments, but passes over space ahead of a value."""

    def __init__(self, lines: AsyncIterator[bytes]) -> None:
        super().__init__(lines, error_line)


_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {LineStream.media_type: {}}}}


@router.post("/chat", response_model=ChatResponse, responses=_STREAMS)
@Access.KEY
async def chat(body: OllamaChatBody, service: TheService) -> Response:
    """Reply to a conversation."""

    async def begin() -> Reply | Loaded:
        if not body.messages:
            return await _load(service.pool.named(body.model), body, as_message)
        request = body.request(body.model, await aside_if_large(body.conversation))
        return await _reply(service, body, request, as_message)

    return await respond(begin, body.stream, LineStream)


@router.post("/generate", response_model=GenerateResponse, responses=_STREAMS)
@Access.KEY
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Reply to one prompt, continue it, or fill the gap between it and a suffix."""

    async def begin() -> Reply | Loaded:
        if not (body.prompt or body.suffix or body.images):
            return await _load(service.pool.named(body.model), body, as_response)
        can_chat = "chat" in (await service.pool.choose(body.model, "complete")).facts.abilities
        source = await aside_if_large(partial(body.source, can_chat=can_chat))
        return await _reply(service, body, body.request(body.model, source), as_response)

    return await respond(begin, body.stream, LineStream)


async def _load(model: ServedModel, body: ReplyBody, wording: Wording) -> Loaded:
    """Or unload it, if it is to be kept for no time."""
    instance = model.instance
    leaves = body.keep_alive == 0 and body.keep(model)
    if not leaves:
        await instance.worker()
        body.keep(model)
    elif not instance.usage.busy:  # Otherwise it leaves when its requests are done.
        await instance.make_way(0)
    return Loaded(body.model or model.name, wording, "unload" if leaves else "load")


async def _reply(
    service: Service, body: ReplyBody, request: GenerationRequest, wording: Wording
) -> Reply:
    generation = await service.generate(await within_context(service, body, request))
    body.keep(service.pool.named(generation.model))
    return Reply(generation, body.model or generation.model, wording)
