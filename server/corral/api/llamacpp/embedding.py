"""`/embedding`."""

from typing import Literal

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, RootModel
from typing_extensions import TypedDict

from corral.api.http import Json, JsonRoute, TheService
from corral.api.openai.embeddings import EmbeddingBody
from corral.api.openai.inputs import Texts, as_list
from corral.protocol import Embed

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class ContentBody(EmbeddingBody):
    unsupported = {**EmbeddingBody.unsupported, "image_data": ([],)}

    input: Texts = Field(validation_alias=AliasChoices("content", "input"))
    encoding_format: Literal["float"] = "float"


class Rows(TypedDict):
    index: int
    embedding: list[list[float]]


class RowsList(RootModel[list[Rows]]):
    """Vectors are pooled, so each `embedding` has one row."""


@router.post("/embedding", response_model=RowsList)
@router.post("/embeddings", include_in_schema=False)
async def embed(body: ContentBody, service: TheService) -> Response:
    """A vector for each input, in a bare list."""
    job = Embed(as_list(body.input), body.dimensions, body.embd_normalize)
    rows = map(list, (await service.embed(body.model, job)).floats())
    return Json([Rows(index=index, embedding=[row]) for index, row in enumerate(rows)])
