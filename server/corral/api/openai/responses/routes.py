"""`/v1/responses` and the routes under it."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response

from corral.api.core.access import Access
from corral.api.core.replies import Caller, EventStream, Json, JsonRoute, TheService, respond
from corral.api.openai.responses import shapes
from corral.api.openai.responses.database import Database
from corral.api.openai.responses.history import History, no_response
from corral.api.openai.responses.reply import Reply
from corral.api.openai.responses.request import PromptBody, ResponseBody
from corral.api.openai.responses.store import Store
from corral.api.openai.responses.tools import Toolbox
from corral.api.openai.responses.truncation import shortened
from corral.chat.conversation import Conversation
from corral.errors import InvalidRequest
from corral.service.generation import Generation
from corral.service.service import Service
from corral.service.threads import aside_if_large

router = APIRouter(prefix="/v1/responses", route_class=JsonRoute, tags=["Responses"])


async def _store(request: Request, caller: Caller) -> Store:
    state = request.app.state
    if not hasattr(state, "responses"):
        state.responses = Database(state.settings.home / "responses.sqlite3")
    return Store(state.responses, caller)


TheStore = Annotated[Store, Depends(_store)]


@router.post(
    "",
    response_model=shapes.ModelResponse,
    responses={200: {"content": {EventStream.media_type: {}}}},
)
@Access.KEY
async def create_response(body: ResponseBody, service: TheService, store: TheStore) -> Response:
    """Reply to a conversation, which may go on from a stored response."""
    history = History(store)
    reply = Reply(body, history)

    async def begin() -> Reply:
        conversation, toolbox = await conversation_of(body, history)
        await reply.begin(await _generate(service, body, conversation), toolbox)
        return reply

    return await respond(begin, body.stream, partial(EventStream, failure=reply.failure))


async def conversation_of(body: PromptBody, history: History) -> tuple[Conversation, Toolbox]:
    items = await history.context(body.previous_response_id, body.items())

    def build() -> tuple[Conversation, Toolbox]:
        return body.conversation_of(items, toolbox := body.toolbox(items)), toolbox

    return await aside_if_large(build)


async def _generate(service: Service, body: ResponseBody, conversation: Conversation) -> Generation:
    while True:
        try:
            return await service.generate(body.request(conversation))
        except InvalidRequest as error:
            may_shorten = body.truncation == "auto" and error.code == "context_length_exceeded"
            if not (may_shorten and (shorter := shortened(conversation))):
                error.param = "input" if error.param == "messages" else error.param
                raise
            conversation = shorter


@router.post("/input_tokens", response_model=shapes.InputTokens)
@Access.KEY
async def count_input_tokens(body: PromptBody, service: TheService, store: TheStore) -> Response:
    """Count the tokens of a request's prompt, before any truncation."""
    conversation, _ = await conversation_of(body, History(store))
    tokens = await service.prompt_tokens(body.model, conversation)
    return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})


@router.get("/{response_id}", response_model=shapes.ModelResponse)
@Access.KEY
async def retrieve_response(response_id: str, store: TheStore, stream: bool = False) -> Response:
    """A stored response."""
    if stream:
        message = "A stored response cannot be streamed. Leave stream out."
        raise InvalidRequest(message, param="stream", code="unsupported_parameter")
    return Json(await History(store).response(response_id))


@router.delete("/{response_id}", response_model=shapes.DeletedResponse)
@Access.KEY
async def delete_response(response_id: str, store: TheStore) -> Response:
    """Erase a stored response. Those that went on from it can no longer be continued."""
    if not await store.delete(response_id):
        raise no_response(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/{response_id}/input_items", response_model=shapes.ItemList)
@Access.KEY
async def list_input_items(
    response_id: str,
    store: TheStore,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """The items that a stored response followed, those of earlier responses included."""
    history = History(store)
    items = await history.inputs(response_id)
    if order == "desc":
        items.reverse()
    if after:
        # Of items with one id the last counts, so that paging always ends.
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
