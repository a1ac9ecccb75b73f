"""`/v1/completions`."""

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core import MAY_STREAM, Access, JsonRoute, TheService, respond
from corral.api.core.logprobs import token_text
from corral.api.core.requests.generation import GenerationBody, TopLogprobs
from corral.api.core.requests.texts import Texts, as_list
from corral.api.openai.generation_reply import ChoiceFrame, Reply, ReplyFrame, choice_frame
from corral.errors import InvalidRequest
from corral.protocol.reports import ScoredToken
from corral.protocol.values import Infill, Text
from corral.service import Update

_DEFAULT_MAX_TOKENS = 16

router = APIRouter(route_class=JsonRoute, tags=["Generate"])


class CompletionBody(GenerationBody):
    prompt: Texts = Field(description="Control tokens that are spelt out here count as such.")
    suffix: str = Field("", description="What follows, for a model that can fill in the middle.")
    logprobs: TopLogprobs | None = None
    echo: bool = Field(False, description="Starts with the prompt, scored if `logprobs` is set.")
    best_of: int | None = Field(None, description="Only 1, or the same as `n`.")

    def prompts(self) -> Infill | list[Text]:
        prompts = as_list(self.prompt)
        if not self.suffix:
            return prompts
        if len(prompts) > 1 or not isinstance(prompts[0], str) or self.echo:
            raise InvalidRequest("suffix needs one prompt, as text, and no echo.", param="suffix")
        return Infill(prompts[0], self.suffix)


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ChoiceFrame):
    text: str
    logprobs: CompletionLogprobs | None


class Completion(ReplyFrame):
    """With `stream`, chunks of this shape, then `[DONE]`."""

    choices: list[CompletionChoice]


@router.post("/v1/completions", response_model=Completion, responses=MAY_STREAM)
@Access.KEY
async def create_completion(body: CompletionBody, service: TheService) -> Response:
    """Continue one or more prompts, by 16 tokens unless `max_tokens` says otherwise."""
    if body.best_of not in (None, 1, body.n):
        raise InvalidRequest(
            "best_of is not supported. Ask for n choices with logprobs, and pick among them.",
            param="best_of",
            code="unsupported_parameter",
        )
    request = body.request(body.prompts(), logprobs=body.logprobs, echo=body.echo)
    request.default_max_tokens = _DEFAULT_MAX_TOKENS

    def choice(update: Update) -> CompletionChoice:
        logprobs = None if body.logprobs is None else _logprobs(update.scored)
        return {**choice_frame(update, body), "text": update.content, "logprobs": logprobs}

    async def begin() -> Reply:
        return Reply(await service.generate(request), body, "cmpl", "text_completion", choice)

    return await respond(begin, body.stream)


def _logprobs(scored: list[ScoredToken]) -> CompletionLogprobs:
    return {
        "tokens": [token_text(token.piece) for token in scored],
        "token_logprobs": [token.logprob for token in scored],
        "top_logprobs": list(map(_top_logprobs, scored)),
        "text_offset": [token.offset for token in scored],
    }


def _top_logprobs(token: ScoredToken) -> dict[str, float] | None:
    """The likeliest tokens and, as OpenAI documents, the one that stands here."""
    if token.logprob is None:
        return None
    top: dict[str, float] = {}
    for other in token.alternatives:
        top.setdefault(token_text(other.piece), other.logprob)
    top.setdefault(token_text(token.piece), token.logprob)
    return top
