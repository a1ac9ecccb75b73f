"""`/api/chat` and `/api/generate`."""

from fastapi import APIRouter, Request, Response

from corral.api.core import Access, JsonRoute, TheService, respond
from corral.api.ollama import reply
from corral.api.ollama.context import hold_to_context
from corral.api.ollama.reply import Layout, LineStream, Loaded, Reply, as_message, as_response
from corral.api.ollama.request import GenerateBody, OllamaChatBody, ReplyBody
from corral.errors import Forbidden, InvalidRequest
from corral.service import GenerationRequest, Service

router = APIRouter(prefix="/api", route_class=JsonRoute, tags=["Ollama"])


@router.post("/chat", response_model=reply.ChatResponse, responses=reply.STREAMS)
@Access.KEY
async def chat(body: OllamaChatBody, service: TheService) -> Response:
    """Reply to a conversation."""

    async def begin() -> Reply | Loaded:
        if not body.messages:
            return await _load(service, body, as_message)
        conversation = await service.context.offload(body.conversation, service.context.warn)
        return await _reply(service, body, body.request(conversation), as_message)

    return await respond(begin, body.stream, LineStream)


@router.post("/generate", response_model=reply.GenerateResponse, responses=reply.STREAMS)
@Access.KEY
async def generate(body: GenerateBody, service: TheService, http: Request) -> Response:
    """Reply to one prompt, continue it, or fill the gap between it and a suffix."""

    async def begin() -> Reply | Loaded:
        if not (body.prompt or body.suffix or body.images):
            if body.keep_alive == 0 and http.headers.get("user-agent", "").startswith("ollama/"):
                _check_stoppable(service, body.model)
            return await _load(service, body, as_response)
        can_chat = "chat" in (await service.models.choose(body.model, "complete")).facts.abilities
        source = await service.context.offload(body.source, can_chat, service.context.warn)
        return await _reply(service, body, body.request(source), as_response)

    return await respond(begin, body.stream, LineStream)


def _check_stoppable(service: Service, name: str) -> None:
    """Other clients read in `done_reason` that a model stays. `ollama stop` shows only errors."""
    model = service.models.named(name)
    if not service.context.admin:
        message = "Stopping a model needs the admin key, which `corral stop` can send."
        raise Forbidden(message, code="admin_key_required")
    if model.pinned:
        message = f"'{model.name}' is pinned. `corral stop {model.name}` unloads it all the same."
        raise InvalidRequest(message, param="keep_alive")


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
