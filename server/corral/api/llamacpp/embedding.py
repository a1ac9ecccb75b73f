"""`/embedding`."""

from typing import Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, RootModel
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.requests.embedding import EmbeddingBody
from corral.api.core.requests.texts import Texts
from corral.api.core.vectors import FloatList, Vector

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class ContentBody(EmbeddingBody):
    unsupported = {**EmbeddingBody.unsupported, "image_data": ([],)}

    input: Texts = Field(validation_alias=AliasChoices("content", "input"))
    own_token_ids: bool = Field(True, description="llama-server's API knows no other ids.")
    encoding_format: Literal["float"] = "float"


class Rows(TypedDict):
    index: int
    embedding: list[FloatList]
    truncated: NotRequired[Literal[True]]


class RowsList(RootModel[list[Rows]]):
    """Vectors are pooled, so each `embedding` has one row."""


@router.post("/embedding", response_model=RowsList)
@router.post("/embeddings", include_in_schema=False)
@Access.KEY
async def embed(body: ContentBody, service: TheService) -> Response:
    """A vector for each input, in a bare list."""
    result = await body.embed(service)
    rows = [Rows(index=at, embedding=[Vector(each)]) for at, each in enumerate(result.vectors)]
    for index in result.truncated:
        rows[index]["truncated"] = True
    return Json(rows)
