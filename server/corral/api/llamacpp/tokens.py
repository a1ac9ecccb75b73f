"""`/tokenize` and `/detokenize` in llama.cpp's shapes, and what lm-eval asks of vLLM's."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Discriminator, Field, RootModel, Tag
from typing_extensions import TypedDict

from corral.api.core import Access, Body, Json, JsonRoute, TheService
from corral.api.core.requests.chat import ChatBody
from corral.config.sampling import TokenId

router = APIRouter(route_class=JsonRoute, tags=["Tokens"])


class TokenizeText(Body):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(
        False,
        validation_alias=AliasChoices("add_special", "add_special_tokens"),
        description="Adds the model's start and end tokens.",
    )
    parse_special: bool = Field(True, description="Reads spelt-out control tokens as such.")
    with_pieces: bool = False


class TokenizeChat(ChatBody):
    unsupported = {**ChatBody.unsupported, "with_pieces": (False,), "content": ("",)}


def _form(body: object) -> str:
    return "(chat)" if isinstance(body, dict) and body.get("messages") is not None else "(text)"


class TokenizeBody(RootModel[TokenizeText | TokenizeChat]):
    root: Annotated[
        Annotated[TokenizeText, Tag("(text)")] | Annotated[TokenizeChat, Tag("(chat)")],
        Discriminator(_form),
    ]


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)


class Piece(TypedDict):
    id: int
    piece: str | list[int]


class Tokens(TypedDict):
    tokens: list[int] | list[Piece]


class Content(TypedDict):
    """The same text, under llama.cpp's name and under vLLM's."""

    content: str
    prompt: str


class TokenizerInfo(TypedDict):
    bos_token: str | None
    eos_token: str | None
    chat_template: str | None
    model_max_length: int


@router.post("/tokenize", response_model=Tokens)
@Access.KEY
async def tokenize(given: TokenizeBody, service: TheService) -> Response:
    """The token ids of a text, or of the prompt that a chat request makes.

    A piece that is only part of a character is given as its bytes.
    """
    body = given.root
    if isinstance(body, TokenizeChat):
        return Json(Tokens(tokens=await body.prompt_tokens(service)))
    result = await service.tokenize(
        body.model, body.content, body.add_special, body.parse_special, body.with_pieces
    )
    if not body.with_pieces:
        return Json(Tokens(tokens=result.tokens))
    pieces = map(_piece, result.tokens, result.pieces)
    return Json(Tokens(tokens=await service.context.offload(list, pieces)))


@router.post("/detokenize", response_model=Content)
@Access.KEY
async def detokenize(body: DetokenizeBody, service: TheService) -> Response:
    """The text that token ids spell."""
    text = await service.detokenize(body.model, body.tokens)
    return Json(Content(content=text, prompt=text))


@router.get("/tokenizer_info")
@Access.KEY
async def tokenizer_info(service: TheService, model: str | None = None) -> TokenizerInfo:
    """A model's start and end tokens and its chat template, the first model's by default."""
    facts = (await service.models.choose(model)).facts
    return {
        "bos_token": facts.bos_token or None,
        "eos_token": facts.eos_token or None,
        "chat_template": facts.chat_template,
        "model_max_length": facts.ctx_size,
    }


def _piece(token: int, piece: bytes) -> Piece:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
