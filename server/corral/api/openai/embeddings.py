"""`/v1/embeddings`."""

import base64
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.http import Body, Json, JsonRoute, TheService, Unsupported
from corral.api.openai.inputs import Texts, as_list
from corral.errors import InvalidRequest
from corral.protocol import Embed
from corral.sampling_options import INT32_MAX

router = APIRouter(route_class=JsonRoute, tags=["Encode"])


class EmbeddingBody(Body):
    unsupported: ClassVar[Unsupported] = {"truncate_prompt_tokens": ()}
    inert = frozenset({"user"})

    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(
        None, ge=1, le=INT32_MAX, description="Keeps this many leading values, then normalises."
    )
    embd_normalize: int = Field(
        2, ge=-1, le=64, description="-1 is raw, 0 scales to int16's range, and p is the p-norm."
    )


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Sequence[float] | str


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingBody, service: TheService) -> Response:
    """A vector for each input. One that is too long for the model is refused, never cut."""
    inputs = as_list(body.input)
    if "" in inputs:
        raise InvalidRequest(f"Input {inputs.index('')} is an empty string.", param="input")
    result = await service.embed(body.model, Embed(inputs, body.dimensions, body.embd_normalize))
    vectors: Iterable[Sequence[float] | str]
    vectors = map(_base64, result.vectors) if body.encoding_format == "base64" else result.floats()
    reply: EmbeddingList = {
        "object": "list",
        "model": result.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }
    return Json(reply)


def _base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
