"""`/completion` and `/infill`."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import APIRouter, Response
from pydantic import RootModel

from corral.api.core import MAY_STREAM, Access, JsonRoute, TheService, respond
from corral.api.core.replies import event
from corral.api.llamacpp.completion_reply import Continuation, PromptReply
from corral.api.llamacpp.completion_request import ContinuationBody, InfillBody, Pieces, PromptBody
from corral.errors import InvalidRequest
from corral.protocol.values import Infill, Text
from corral.service import Service
from corral.service.generation_request import MOST_CHOICES

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class Continuations(RootModel[Continuation | list[Continuation]]):
    """One completion, or a list of several. With `stream`, chunks come before each completion."""


@router.post("/completion", response_model=Continuations, responses=MAY_STREAM)
@router.post("/completions", include_in_schema=False)
@Access.KEY
async def complete(body: PromptBody, service: TheService) -> Response:
    """Continue one or more prompts, without a limit unless `n_predict` gives one."""
    prompts = body.prompts()
    if len(prompts) * body.n > MOST_CHOICES:
        message = f"A request may ask for {MOST_CHOICES} completions in all. Send fewer prompts."
        raise InvalidRequest(message, param="prompt")

    async def begin() -> _Replies:
        model = (await service.models.choose(body.model, "complete")).name
        return await _begin(service, body, await _texts(service, model, prompts))

    return await respond(begin, body.stream)


@router.post("/infill", response_model=Continuations, responses=MAY_STREAM)
@Access.KEY
async def infill(body: InfillBody, service: TheService) -> Response:
    """Write what belongs between a prefix and a suffix, with a model that was trained to."""
    return await respond(partial(_begin, service, body, [body.infill()]), body.stream)


async def _texts(service: Service, model: str, prompts: list[str | Pieces]) -> list[list[Text]]:
    """Each prompt as a text or as token ids, alone in a list, since each is a job of its own."""
    texts: list[list[Text]] = []
    earlier = 0
    for prompt in prompts:
        if isinstance(prompt, str):
            texts.append([prompt])
            continue
        tokens: list[int] = []
        for at, piece in enumerate(prompt):
            if isinstance(piece, int):
                tokens.append(piece)
            else:
                kept = earlier + len(tokens)
                more = await service.tokenize(model, piece, add_special=at == 0, earlier=kept)
                tokens += more.tokens
        texts.append([tokens])
        earlier += len(tokens)
    return texts


class _Replies(list[PromptReply]):
    async def whole(self) -> object:
        results = [result for reply in self for result in await reply.whole()]
        return results if len(results) > 1 else results[0]

    async def stream(self) -> AsyncIterator[bytes]:
        for reply in self:
            async for chunks in reply.stream():
                yield b"".join(map(event, chunks))


async def _begin(
    service: Service, body: ContinuationBody, prompts: Sequence[Infill | list[Text]]
) -> _Replies:
    replies, settings = _Replies(), None
    # Every job holds the settings, and every choice's reply repeats them.
    size = await service.context.offload(body.size_of_settings)
    await service.context.memory.reserve("replies' settings", size * len(prompts) * body.n)
    for at, prompt in enumerate(prompts):
        generation = await service.generate(body.request(prompt, logprobs=body.n_probs or None))
        settings = settings or body.settings(service.models.named(generation.model))
        replies.append(PromptReply(generation, body, settings, first_index=at * body.n))
    return replies
