"""Reranking, as Cohere, Jina, TEI and llama.cpp ask for it."""

import uuid
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, RootModel
from typing_extensions import TypedDict

from corral.api.core import Access, Body, Json, JsonRoute, TheService, Unsupported
from corral.api.openai.embeddings import InputUsage
from corral.errors import InvalidRequest
from corral.service import Ranking, Service

_Some = Field(min_length=1, max_length=10_000)

router = APIRouter(route_class=JsonRoute, tags=["Encode"])


class Query(Body):
    unsupported: ClassVar[Unsupported] = {"image": ()}

    text: str = Field(min_length=1)


class RerankBody(Body):
    unsupported: ClassVar[Unsupported] = {
        "max_chunks_per_doc": (1,),
        "relevant_spans": ({"mode": "disabled"},),
        "return_embeddings": (False,),
        "truncation_direction": ("right", "Right"),
    }
    inert = frozenset({"priority"})

    model: str | None = None
    query: Annotated[str, Field(min_length=1)] | Query
    documents: Annotated[list[str | dict[str, Any]], _Some] | None = None
    texts: Annotated[list[str], _Some] | None = Field(None, description="TEI's `documents`.")
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=64, description="What to read of an object, in order."
    )
    top_n: int | None = Field(None, ge=1)
    max_tokens_per_doc: int | None = Field(None, ge=1, le=2**24)
    truncate: bool = Field(
        True,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="false refuses a pair that is too long, instead of cutting it.",
    )
    return_documents: bool = True
    return_text: bool = Field(False, description="TEI's `return_documents`.")
    raw_scores: bool = Field(False, description="Gives the model's logits, not scores from 0 to 1.")

    async def rank(self, service: Service) -> Ranking:
        if bool(self.documents) == bool(self.texts):
            raise InvalidRequest("Give either documents or texts.", param="documents")
        query = self.query if isinstance(self.query, str) else self.query.text
        texts = self.texts or [self._text(*each) for each in enumerate(self.documents or ())]
        return await service.rerank(
            self.model, query, texts, self.max_tokens_per_doc, self.truncate
        )

    def best(self, ranking: Ranking) -> list[tuple[int, float]]:
        """The index and the score of each document that was asked for."""
        return [
            (ranked.document, ranked.logit if self.raw_scores else ranked.probability)
            for ranked in ranking.best_first[: self.top_n]
        ]

    def _text(self, index: int, document: str | dict[str, Any]) -> str:
        if isinstance(document, str):
            return document
        if "rank_fields" not in self.model_fields_set and document.get("image"):
            param = f"documents[{index}].image"
            raise InvalidRequest(f"{param}: images cannot be ranked. Send text.", param=param)
        given = [name for name in dict.fromkeys(self.rank_fields) if document.get(name) is not None]
        for name in given or self.rank_fields:
            if not isinstance(document.get(name), str):
                param = f"documents[{index}].{name}"
                raise InvalidRequest(f"{param}: A string is required.", param=param)
        return "\n".join(document[name] for name in given)


class RerankResult(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]
    truncated: NotRequired[Literal[True]]


class RerankMeta(TypedDict):
    tokens: dict[Literal["input_tokens"], int]
    warnings: NotRequired[list[str]]


class RerankList(TypedDict):
    id: str
    object: Literal["list"]
    model: str
    results: list[RerankResult]
    usage: InputUsage
    meta: RerankMeta


class TextRank(TypedDict):
    index: int
    score: float
    text: NotRequired[str]
    truncated: NotRequired[Literal[True]]


class RerankReply(RootModel[RerankList | list[TextRank]]):
    """A request with `texts` is answered as TEI answers, with a bare list."""


@router.post("/v1/rerank", response_model=RerankReply)
@router.post("/rerank", response_model=RerankReply)
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
@Access.KEY
async def rerank(body: RerankBody, service: TheService) -> Response:
    """The documents, best first. One that is too long is scored by its start, and marked so."""
    ranking = await body.rank(service)
    return Json(_text_ranks(body, ranking) if body.texts else _rerank_list(body, ranking))


@router.post("/v2/rerank", response_model=RerankReply)
@Access.KEY
async def rerank_v2(body: RerankBody, service: TheService) -> Response:
    """Cohere's second version, which does not send the documents back unless it is asked to."""
    if "return_documents" not in body.model_fields_set:
        body.return_documents = False
    return await rerank(body, service)


def _rerank_list(body: RerankBody, ranking: Ranking) -> RerankList:
    results: list[RerankResult] = []
    for index, score in body.best(ranking):
        results.append({"index": index, "relevance_score": score})
        if body.documents and body.return_documents:
            given = body.documents[index]
            results[-1]["document"] = {"text": given} if isinstance(given, str) else given
        if index in ranking.truncated:
            results[-1]["truncated"] = True
    meta: RerankMeta = {"tokens": {"input_tokens": ranking.prompt_tokens}}
    if ranking.truncated:  # This also names those that `top_n` left out, perhaps for being cut.
        indexes = ", ".join(map(str, sorted(ranking.truncated)))
        meta["warnings"] = [f"These documents, or the query, were cut before scoring: {indexes}."]
    return {
        "id": str(uuid.uuid4()),
        "object": "list",
        "model": ranking.model,
        "results": results,
        "usage": {"prompt_tokens": ranking.prompt_tokens, "total_tokens": ranking.prompt_tokens},
        "meta": meta,
    }


def _text_ranks(body: RerankBody, ranking: Ranking) -> list[TextRank]:
    ranks: list[TextRank] = []
    for index, score in body.best(ranking):
        ranks.append({"index": index, "score": score})
        if body.texts and body.return_text:
            ranks[-1]["text"] = body.texts[index]
        if index in ranking.truncated:
            ranks[-1]["truncated"] = True
    return ranks
