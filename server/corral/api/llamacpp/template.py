"""`/apply-template` and `/v1/chat/completions/input_tokens`."""

from typing import NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.replies import warnings_field
from corral.api.core.requests.chat import ChatBody
from corral.api.core.usage import InputTokens
from corral.text.markers import unescape

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class GrammarPart(TypedDict):
    kind: str
    text: str


class ReplyGrammar(TypedDict):
    """A grammar in llguidance's Lark. `@g0` is the first part. The prompt ends with `opening`."""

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
    conversation = await service.context.offload(body.conversation, service.context.warn)
    chat = await service.render(body.model, conversation, body.output())
    reply: AppliedTemplate = {
        "prompt": await service.context.offload(unescape, chat.prompt),
        "grammar": None,
        "thinking_forced_open": chat.reasoning is not None and chat.reasoning.opened,
        **warnings_field(service.context),
    }
    if grammar := chat.grammar:
        parts = [GrammarPart(kind=part.kind, text=part.text) for part in grammar.parts]
        reply["grammar"] = {"lark": grammar.lark, "parts": parts, "opening": grammar.opening}
    return Json(reply)


@router.post("/v1/chat/completions/input_tokens", response_model=InputTokens)
@router.post("/chat/completions/input_tokens", include_in_schema=False)
@Access.KEY
async def count_chat_tokens(body: ChatBody, service: TheService) -> Response:
    """The size of the prompt that a chat request makes."""
    tokens = await body.prompt_tokens(service)
    return Json({"object": "response.input_tokens", "input_tokens": len(tokens)})
