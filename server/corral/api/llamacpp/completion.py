"""`/completion` and `/infill`."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import APIRouter, Response
from pydantic import RootModel

from corral.api.access import Access
from corral.api.http import EventStream, Json, JsonRoute, TheService, event, status_of
from corral.api.llamacpp.completion_reply import Continuation, PromptReply
from corral.api.llamacpp.completion_request import ContinuationBody, InfillBody, Pieces, PromptBody
from corral.api.openai.errors import error_body
from corral.errors import CorralError, InvalidRequest
from corral.protocol import Infill, Text, Tokenize
from corral.service.service import MOST_CHOICES, Service

_MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {EventStream.media_type: {}}}}

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class Continuations(RootModel[Continuation | list[Continuation]]):
    """A list if there are several. With `stream`, chunks and then one of these for each."""


@router.post("/completion", response_model=Continuations, responses=_MAY_STREAM)
@router.post("/completions", include_in_schema=False)
@Access.KEY
async def complete(body: PromptBody, service: TheService) -> Response:
    """Continue one or more prompts, without a limit unless `n_predict` gives one."""
    prompts = body.prompts()
    if len(prompts) * body.n > MOST_CHOICES:
        message = f"A request may ask for {MOST_CHOICES} completions in all. Send fewer prompts."
        raise InvalidRequest(message, param="prompt")
    model = (await service.pool.choose(body.model, "complete")).name
    return await _reply(service, body, [[await _text(service, model, each)] for each in prompts])


@router.post("/infill", response_model=Continuations, responses=_MAY_STREAM)
@Access.KEY
async def infill(body: InfillBody, service: TheService) -> Response:
    """Write what belongs between a prefix and a suffix, with a model that was trained to."""
    return await _reply(service, body, [body.infill()])


async def _text(service: Service, model: str, prompt: str | Pieces) -> Text:
    if isinstance(prompt, str):
        return prompt
    tokens: list[int] = []
    for at, piece in enumerate(prompt):
        if isinstance(piece, int):
            tokens.append(piece)
        else:
            tokens += (await service.tokenize(model, Tokenize(piece, add_special=at == 0))).tokens
    return tokens


async def _reply(
    service: Service, body: ContinuationBody, prompts: Sequence[Infill | list[Text]]
) -> Response:
    replies = []
    for at, prompt in enumerate(prompts):
        generation = await service.generate(body.request(prompt, logprobs=body.n_probs or None))
        defaults = service.pool.named(generation.model).sampling
        replies.append(PromptReply(generation, body, defaults, first_index=at * body.n))
    if body.stream:
        return EventStream(_events(replies))
    results = [result for reply in replies for result in await reply.whole()]
    return Json(results if len(results) > 1 else results[0])


async def _events(replies: list[PromptReply]) -> AsyncIterator[bytes]:
    try:
        for reply in replies:
            async for chunks in reply.stream():
                yield b"".join(map(event, chunks))
    except CorralError as error:
        yield event(error_body(error, status_of(error)))
