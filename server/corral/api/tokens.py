"""`/tokenize` and `/detokenize`, in llama.cpp's shapes."""

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.http import Body, Json, JsonRoute, TheService
from corral.protocol import Detokenize, Tokenize
from corral.sampling_options import TokenId

router = APIRouter(route_class=JsonRoute, tags=["Tokens"])


class TokenizeBody(Body):
    model: str | None = None
    content: str
    add_special: bool = Field(False, description="Adds the model's start and end tokens.")
    parse_special: bool = Field(True, description="Reads spelt-out control tokens as such.")
    with_pieces: bool = False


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
async def tokenize(body: TokenizeBody, service: TheService) -> Response:
    """A text's token ids. A piece that is only part of a character is given as its bytes."""
    job = Tokenize(body.content, body.add_special, body.parse_special, body.with_pieces)
    result = await service.tokenize(body.model, job)
    if not body.with_pieces:
        return Json(Tokens(tokens=result.tokens))
    return Json(Tokens(tokens=list(map(_piece, result.tokens, result.pieces))))


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: TheService) -> Content:
    """The text that token ids spell."""
    return {"content": await service.detokenize(body.model, Detokenize(body.tokens))}


def _piece(token: int, piece: bytes) -> Piece:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
