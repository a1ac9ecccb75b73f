"""`/v1/messages`."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.anthropic.reply import AnthropicMessage, Reply, error_body
from corral.api.anthropic.request import MessageBody, PromptBody
from corral.api.core import MAY_STREAM, Access, JsonRoute, TheService, respond
from corral.api.core.errors import status_of
from corral.api.core.replies import EventStream, named_event

router = APIRouter(route_class=JsonRoute, tags=["Anthropic"])


class _MessageStream(EventStream):
    keep_alive = named_event({"type": "ping"})

    def __init__(self, events: AsyncIterator[bytes]) -> None:
        super().__init__(events, lambda error: named_event(error_body(error, status_of(error))))


class InputTokenCount(TypedDict):
    input_tokens: int


@router.post("/v1/messages", response_model=AnthropicMessage, responses=MAY_STREAM)
@Access.KEY
async def create_message(body: MessageBody, service: TheService) -> Response:
    """Reply to a conversation."""

    async def begin() -> Reply:
        request = await service.context.offload(body.request, service.context.warn)
        return Reply(await service.generate(request), shows_reasoning=body.displays_reasoning)

    return await respond(begin, body.stream, _MessageStream)


@router.post("/v1/messages/count_tokens")
@Access.KEY
async def count_tokens(body: PromptBody, service: TheService) -> InputTokenCount:
    """The size of a conversation's prompt, even if that is more than the model can take."""
    conversation = await service.context.offload(body.conversation, service.context.warn)
    return {"input_tokens": len(await service.prompt_tokens(body.model, conversation))}
