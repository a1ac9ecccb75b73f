"""`/tokenize` and `/detokenize`, in llama.cpp's shapes."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Discriminator, Field, RootModel, Tag
from typing_extensions import TypedDict

from corral.api.access import Access
from corral.api.http import Body, Json, JsonRoute, TheService
from corral.api.openai.chat_request import ChatBody
from corral.protocol import Detokenize, Tokenize
from corral.sampling_options import TokenId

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
    content: str


@router.post("/tokenize", response_model=Tokens)
@Access.KEY
async def tokenize(given: TokenizeBody, service: TheService) -> Response:
    """The token ids of a text, or of the prompt that a chat request makes.

    A piece that is only part of a character is given as its bytes.
    """
    body = given.root
    if isinstance(body, TokenizeChat):
        return Json(Tokens(tokens=await service.prompt_tokens(body.model, body.conversation())))
    job = Tokenize(body.content, body.add_special, body.parse_special, body.with_pieces)
    result = await service.tokenize(body.model, job)
    if not body.with_pieces:
        return Json(Tokens(tokens=result.tokens))
    return Json(Tokens(tokens=list(map(_piece, result.tokens, result.pieces))))


@router.post("/detokenize")
@Access.KEY
async def detokenize(body: DetokenizeBody, service: TheService) -> Content:
    """The text that token ids spell."""
    return {"content": await service.detokenize(body.model, Detokenize(body.tokens))}


def _piece(token: int, piece: bytes) -> Piece:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
