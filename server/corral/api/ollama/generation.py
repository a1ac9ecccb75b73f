"""`/api/chat` and `/api/generate`."""

from typing import Any

from fastapi import APIRouter, Response

from corral.api.http import EventStream, Json, JsonRoute, TheService
from corral.api.ollama.names import served_name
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
from corral.service.generation import Generation

router = APIRouter(route_class=JsonRoute)


class LineStream(EventStream):
    media_type = "application/x-ndjson"


_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {LineStream.media_type: {}}}}


@router.post("/chat", response_model=ChatResponse, responses=_STREAMS)
async def chat(body: OllamaChatBody, service: TheService) -> Response:
    """Reply to a conversation."""
    name = served_name(service.pool, body.model)
    if not body.messages:
        return await _load(service.pool.choose(name), body, as_message)
    generation = await service.generate(body.request(name, body.conversation()))
    return await _respond(generation, body, as_message)


@router.post("/generate", response_model=GenerateResponse, responses=_STREAMS)
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Reply to one prompt, continue it, or fill the gap between it and a suffix."""
    name = served_name(service.pool, body.model)
    if not (body.prompt or body.suffix or body.images):
        return await _load(service.pool.choose(name), body, as_response)
    can_chat = "chat" in service.pool.choose(name, "complete").facts.abilities
    generation = await service.generate(body.request(name, body.source(can_chat=can_chat)))
    return await _respond(generation, body, as_response)


async def _load(model: Model, body: ReplyBody, wording: Wording) -> Response:
    await model.worker()
    return Json(loaded(body.model or model.name, wording))


async def _respond(generation: Generation, body: ReplyBody, wording: Wording) -> Response:
    reply = Reply(generation, body.model or generation.model, wording)
    return LineStream(reply.stream()) if body.stream else Json(await reply.whole())
