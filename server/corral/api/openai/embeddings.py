"""`/v1/embeddings`."""

import base64
from typing import Literal, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.requests.embedding import EmbeddingBody
from corral.api.core.requests.texts import as_list
from corral.api.core.vectors import FloatList, Vector
from corral.errors import InvalidRequest

router = APIRouter(route_class=JsonRoute, tags=["Encode"])


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: FloatList | str


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage
    truncated: NotRequired[list[int]]


@router.post("/v1/embeddings", response_model=EmbeddingList)
@Access.KEY
async def create_embeddings(body: EmbeddingBody, service: TheService) -> Response:
    """A vector for each input. One that is too long for the model is refused by default."""
    if "" in (inputs := as_list(body.input)):
        raise InvalidRequest(f"Input {inputs.index('')} is an empty string.", param="input")
    result = await body.embed(service)
    written = _base64 if body.encoding_format == "base64" else Vector
    reply: EmbeddingList = {
        "object": "list",
        "model": result.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": written(vector)}
            for index, vector in enumerate(result.vectors)
        ],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }
    if result.truncated:
        reply["truncated"] = result.truncated
    return Json(reply)


def _base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
