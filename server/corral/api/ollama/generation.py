"""`/api/chat` and `/api/generate`."""

from typing import Any

from fastapi import APIRouter, Response

from corral.api.core import Access, JsonRoute, TheService, respond
from corral.api.ollama import reply
from corral.api.ollama.context import hold_to_context
from corral.api.ollama.reply import Layout, LineStream, Loaded, Reply, as_message, as_response
from corral.api.ollama.request import GenerateBody, OllamaChatBody, ReplyBody
from corral.service import GenerationRequest, Service

router = APIRouter(prefix="/api", route_class=JsonRoute, tags=["Ollama"])


_STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {LineStream.media_type: {}}}}


@router.post("/chat", response_model=reply.ChatResponse, responses=_STREAMS)
@Access.KEY
async def chat(body: OllamaChatBody, service: TheService) -> Response:
    """Reply to a conversation."""

    async def begin() -> Reply | Loaded:
        if not body.messages:
            return await _load(service, body, as_message)
        conversation = await service.context.offload(body.conversation, service.context.warn)
        return await _reply(service, body, body.request(conversation), as_message)

    return await respond(begin, body.stream, LineStream)


@router.post("/generate", response_model=reply.GenerateResponse, responses=_STREAMS)
@Access.KEY
async def generate(body: GenerateBody, service: TheService) -> Response:
    """Reply to one prompt, continue it, or fill the gap between it and a suffix."""

    async def begin() -> Reply | Loaded:
        if not (body.prompt or body.suffix or body.images):
            return await _load(service, body, as_response)
        can_chat = "chat" in (await service.models.choose(body.model, "complete")).facts.abilities
        source = await service.context.offload(body.source, can_chat, service.context.warn)
        return await _reply(service, body, body.request(source), as_response)

    return await respond(begin, body.stream, LineStream)


async def _load(service: Service, body: ReplyBody, layout: Layout) -> Loaded:
    """A request for no text loads its model or, with a `keep_alive` of 0, unloads it."""
    models, model = service.models, service.models.named(body.model)
    if leaves := body.keep_alive == 0 and models.keep_for(model.name, 0):
        await models.unload(model.name, only_if_idle=True)  # A busy one leaves when it is done.
    else:
        await models.choose(model.name)
        models.keep_for(model.name, body.keep_alive)
    return Loaded(body.model or model.name, layout, "unload" if leaves else "load")


async def _reply(
    service: Service, body: ReplyBody, request: GenerationRequest, layout: Layout
) -> Reply:
    await hold_to_context(service, body, request)
    generation = await service.generate(request)
    service.models.keep_for(generation.model, body.keep_alive)
    return Reply(generation, body.model or generation.model, layout)
