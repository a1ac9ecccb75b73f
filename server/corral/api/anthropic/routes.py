"""`/v1/messages`."""

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.access import Access
from corral.api.anthropic.reply import AnthropicMessage, Reply
from corral.api.anthropic.request import MessageBody, PromptBody
from corral.api.http import EventStream, Json, JsonRoute, TheService, named_event

_PING = named_event({"type": "ping"})

router = APIRouter(route_class=JsonRoute, tags=["Anthropic"])


class InputTokenCount(TypedDict):
    input_tokens: int


@router.post(
    "/v1/messages",
    response_model=AnthropicMessage,
    responses={200: {"content": {EventStream.media_type: {}}}},
)
@Access.KEY
async def create_message(body: MessageBody, service: TheService) -> Response:
    """Reply to a conversation."""
    reply = Reply(await service.generate(body.request()), shows_thinking=body.shows_thinking)
    return EventStream(reply.stream(), _PING) if body.stream else Json(await reply.whole())


@router.post("/v1/messages/count_tokens")
@Access.KEY
async def count_tokens(body: PromptBody, service: TheService) -> InputTokenCount:
    """The size of a conversation's prompt, even if that is more than the model can take."""
    return {"input_tokens": len(await service.prompt_tokens(body.model, body.conversation()))}
