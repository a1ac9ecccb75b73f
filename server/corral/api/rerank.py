"""`/v1/rerank`, in the shape that Cohere, Jina and llama.cpp share."""

from typing import Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.http import Body, Json, JsonRoute, TheService
from corral.api.openai.embeddings import InputUsage
from corral.protocol import Rerank

router = APIRouter(route_class=JsonRoute, tags=["Encode"])


class Document(TypedDict):
    text: str


class RerankBody(Body):
    unsupported = {
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "truncate": (True,),
    }

    model: str | None = None
    query: str = Field(min_length=1)
    documents: list[str | Document] = Field(min_length=1, max_length=10_000)
    top_n: int | None = Field(None, ge=1)
    max_tokens_per_doc: int | None = Field(None, ge=1, le=2**24)
    return_documents: bool = True
    raw_scores: bool = Field(False, description="Gives the model's logits, not scores from 0 to 1.")


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankList(TypedDict):
    object: Literal["list"]
    model: str
    results: list[RerankResult]
    usage: InputUsage


@router.post("/v1/rerank", response_model=RerankList)
async def rerank(body: RerankBody, service: TheService) -> Response:
    """The documents, best first. One that is too long for the model is scored by its start."""
    texts = [each if isinstance(each, str) else each["text"] for each in body.documents]
    ranking = await service.rerank(body.model, Rerank(body.query, texts, body.max_tokens_per_doc))
    results: list[RerankResult] = []
    for ranked in ranking.best_first[: body.top_n]:
        score = ranked.logit if body.raw_scores else ranked.probability
        results.append({"index": ranked.document, "relevance_score": score})
        if body.return_documents:
            results[-1]["document"] = {"text": texts[ranked.document]}
    reply: RerankList = {
        "object": "list",
        "model": ranking.model,
        "results": results,
        "usage": {"prompt_tokens": ranking.prompt_tokens, "total_tokens": ranking.prompt_tokens},
    }
    return Json(reply)
