"""`/api/chat` and `/api/generate`."""

from typing import Any

from fastapi import APIRouter, Response

from corral.api.access import Access
from corral.api.http import EventStream, Json, JsonRoute, TheService
from corral.api.ollama.context import within_context
from corral.api.ollama.reply import (
    ChatResponse,
    GenerateResponse,
    Reply,
    Wording,
    as_message,
    as_response,
    loaded,
)
from corral.api.ollama.request import GenerateBody, OllamaChatBody, ReplyBody
from corral.pool.models import Model
from corral.service.generation import GenerationRequest
from corral.service.service import Service

router = APIRouter(route_class=JsonRoute)


class LineStream(EventStream):
    media_type = "application/x-ndjson"


_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {LineStream.media_type: {}}}}


@router.post("/chat", response_model=ChatResponse, responses=_STREAMS)
@Access.KEY
async def chat(body: OllamaChatBody, service: TheService) -> Response:
    """Reply to a conversation."""
    if not body.messages:
        return await _load(service.pool.named(body.model), body, as_message)
    return await _respond(service, body, body.request(body.model, body.conversation()), as_message)


@router.post("/generate", response_model=GenerateResponse, responses=_STREAMS)
@Access.KEY
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Reply to one prompt, continue it, or fill the gap between it and a suffix."""
    if not (body.prompt or body.suffix or body.images):
        return await _load(service.pool.named(body.model), body, as_response)
    can_chat = "chat" in (await service.pool.choose(body.model, "complete")).facts.abilities
    request = body.request(body.model, body.source(can_chat=can_chat))
    return await _respond(service, body, request, as_response)


async def _load(model: Model, body: ReplyBody, wording: Wording) -> Response:
    """Or unload it, if it is to be kept for no time."""
    instance = model.instance
    leaves = body.keep_alive == 0 and body.keep(model)
    if not leaves:
        await instance.worker()
        body.keep(model)
    elif not instance.usage.busy:  # Otherwise it leaves when its requests are done.
        await instance.make_way(0)
    return Json(loaded(body.model or model.name, wording, "unload" if leaves else "load"))


async def _respond(
    service: Service, body: ReplyBody, request: GenerationRequest, wording: Wording
) -> Response:
    generation = await service.generate(await within_context(service, body, request))
    body.keep(service.pool.named(generation.model))
    reply = Reply(generation, body.model or generation.model, wording)
    return LineStream(reply.stream()) if body.stream else Json(await reply.whole())
