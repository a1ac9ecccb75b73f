"""`/v1/responses` and the routes under it."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from corral.api.core import MAY_STREAM, Access, Json, JsonRoute, TheService, respond
from corral.api.core.replies import EventStream
from corral.api.core.routing import context_of
from corral.api.core.usage import InputTokens
from corral.api.openai.responses import shapes
from corral.api.openai.responses.database import FILE_NAME, Database
from corral.api.openai.responses.history import History
from corral.api.openai.responses.reply import Reply
from corral.api.openai.responses.request import PromptBody, ResponseBody
from corral.api.openai.responses.store import Store
from corral.api.openai.responses.tools import Toolbox
from corral.chat.conversation import Conversation
from corral.errors import InvalidRequest
from corral.service import Generation, Service

router = APIRouter(prefix="/v1/responses", route_class=JsonRoute, tags=["Responses"])


async def _history(request: Request) -> History:
    state = request.app.state
    settings = state.runtime.settings
    if not hasattr(state, "responses"):
        state.responses = Database(settings.home / FILE_NAME)
    return History(Store.of(state.responses, context_of(request.scope), settings))


TheHistory = Annotated[History, Depends(_history)]


@router.post("", response_model=shapes.ModelResponse, responses=MAY_STREAM)
@Access.KEY
async def create_response(body: ResponseBody, service: TheService, history: TheHistory) -> Response:
    """Reply to a conversation, which may go on from a stored response."""
    reply = Reply(body, history)

    async def begin() -> Reply:
        conversation, toolbox = await conversation_of(body, history)
        await reply.begin(await _generate(service, body, conversation), toolbox)
        return reply

    return await respond(begin, body.stream, partial(EventStream, failure=reply.failure))


async def conversation_of(body: PromptBody, history: History) -> tuple[Conversation, Toolbox]:
    items = await history.before_reply(body.previous_response_id, body.items())
    return await history.context.offload(body.conversation_of, items, history.context.warn)


async def _generate(service: Service, body: ResponseBody, conversation: Conversation) -> Generation:
    while True:
        try:
            return await service.generate(body.request(conversation))
        except InvalidRequest as error:
            may_shorten = body.truncation == "auto" and error.code == "context_length_exceeded"
            if not (may_shorten and (shorter := _shortened(conversation))):
                error.param = "input" if error.param == "messages" else error.param
                raise
            conversation = shorter


def _shortened(conversation: Conversation) -> Conversation | None:
    """Drop the oldest quarter of the turns. Instructions and the last turn always stay."""
    messages = conversation.messages
    later_turns = [at for at, message in enumerate(messages) if message.role == "user"][1:]
    if not later_turns:
        return None
    cut = later_turns[ceil(len(later_turns) / 4) - 1]
    instructions = [m for m in messages[:cut] if m.is_instruction]
    return replace(conversation, messages=[*instructions, *messages[cut:]])


@router.post("/input_tokens", response_model=InputTokens)
@Access.KEY
async def count_input_tokens(
    body: PromptBody, service: TheService, history: TheHistory
) -> Response:
    """Count the tokens of a request's prompt, before any truncation."""
    conversation, _ = await conversation_of(body, history)
    tokens = await service.prompt_tokens(body.model, conversation)
    return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})


@router.get("/{response_id}", response_model=shapes.ModelResponse)
@Access.KEY
async def retrieve_response(
    response_id: str, history: TheHistory, stream: bool = False
) -> Response:
    """A stored response."""
    if stream:
        message = "A stored response cannot be streamed. Leave stream out."
        raise InvalidRequest(message, param="stream", code="unsupported_parameter")
    return Json(await history.response(response_id))


@router.delete("/{response_id}", response_model=shapes.DeletedResponse)
@Access.KEY
async def delete_response(response_id: str, history: TheHistory) -> Response:
    """Erase a stored response. Those that went on from it can no longer be continued."""
    await history.delete(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items", response_model=shapes.ItemList)
@Access.KEY
async def list_input_items(
    response_id: str,
    history: TheHistory,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """The items that a stored response followed, those of earlier responses included."""
    items = await history.inputs(response_id)
    if order == "desc":
        items.reverse()
    if after:
        # If several items share an id the last counts, so that paging always ends.
        ends = {item.id: end for end, item in enumerate(items, 1)}
        if after not in ends:
            raise InvalidRequest("after names no item of this response.", param="after")
        items = items[ends[after] :]
    page = items[:limit]
    first, last = (page[0].id, page[-1].id) if page else (None, None)
    data, more = await history.as_stored(page), len(items) > limit
    return Json(
        {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
    )
