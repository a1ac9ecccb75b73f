"""`/apply-template` and `/v1/chat/completions/input_tokens`."""

from typing import NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core.access import Access
from corral.api.core.replies import Json, JsonRoute, TheService, warnings_field
from corral.api.core.requests.chat import ChatBody
from corral.api.openai.responses.shapes import InputTokens
from corral.service.threads import aside_if_large
from corral.text.markers import unescape

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class GrammarPart(TypedDict):
    kind: str
    text: str


class ReplyGrammar(TypedDict):
    """In llguidance's Lark, where `@g0` is the first part. The prompt ends with `opening`."""

    lark: str
    parts: list[GrammarPart]
    opening: str


class AppliedTemplate(TypedDict):
    prompt: str
    grammar: ReplyGrammar | None
    thinking_forced_open: bool
    warnings: NotRequired[list[str]]


@router.post("/apply-template", response_model=AppliedTemplate)
@Access.KEY
async def apply_template(body: ChatBody, service: TheService) -> Response:
    """The prompt that a chat request makes, and the grammar that its reply would be held to."""
    turn = await service.render(body.model, await aside_if_large(body.conversation), body.output())
    reply: AppliedTemplate = {
        "prompt": await aside_if_large(unescape, turn.prompt),
        "grammar": None,
        "thinking_forced_open": turn.reasoning is not None and turn.reasoning.opened,
        **warnings_field(),
    }
    if grammar := turn.grammar:
        parts = [GrammarPart(kind=part.kind, text=part.text) for part in grammar.parts]
        reply["grammar"] = {"lark": grammar.lark, "parts": parts, "opening": grammar.opening}
    return Json(reply)


@router.post("/v1/chat/completions/input_tokens", response_model=InputTokens)
@router.post("/chat/completions/input_tokens", include_in_schema=False)
@Access.KEY
async def count_chat_tokens(body: ChatBody, service: TheService) -> Response:
    """The size of the prompt that a chat request makes."""
    tokens = await service.prompt_tokens(body.model, await aside_if_large(body.conversation))
    return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})
