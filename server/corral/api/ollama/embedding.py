"""`/api/embed`, and the older `/api/embeddings`."""

from typing import Annotated, Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core.access import Access
from corral.api.core.replies import JsonRoute, TheService
from corral.api.core.requests.embedding import PromptedBody
from corral.api.core.requests.texts import MOST_TEXTS, as_list
from corral.api.core.vectors import FloatList, Vector, vectors_response
from corral.api.ollama.reply import waited_ns
from corral.api.ollama.request import ModelBody
from corral.config.sampling import INT32_MAX
from corral.pool.model import ServedModel
from corral.protocol import Embed
from corral.service.service import Embeddings, Service

router = APIRouter(route_class=JsonRoute)


class _EmbedderBody(ModelBody, PromptedBody):
    """The fields that both routes take."""


class EmbedBody(_EmbedderBody):
    input: str | Annotated[list[str], Field(max_length=MOST_TEXTS, fail_fast=True)] = Field(
        "", description="With none, nothing is embedded."
    )
    truncate: bool = Field(True, description="false refuses an input that is too long.")
    dimensions: int = Field(0, ge=0, le=INT32_MAX, description="0 keeps them all.")


class EmbedResponse(TypedDict):
    model: str
    embeddings: list[FloatList]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    truncated: NotRequired[list[int]]


class PromptEmbeddingBody(_EmbedderBody):
    prompt: str = ""


class PromptEmbedding(TypedDict):
    embedding: FloatList
    truncated: NotRequired[Literal[True]]


@router.post("/embed", response_model=EmbedResponse)
@Access.KEY
async def embed(body: EmbedBody, service: TheService) -> Response:
    """A unit vector for each input."""
    model = await _ready(service, body)
    load_ns = waited_ns()
    inputs = as_list(body.input) if body.input else []
    job = Embed(inputs, body.dimensions or None, truncate=body.truncate)
    result = await _embed(service, model, body, job)
    reply: EmbedResponse = {
        "model": body.model or result.model,
        "embeddings": list(map(Vector, result.vectors)),
        "total_duration": waited_ns(),
        "load_duration": load_ns,
        "prompt_eval_count": result.prompt_tokens,
    }
    if result.truncated:
        reply["truncated"] = result.truncated
    return await vectors_response(reply, result)


@router.post("/embeddings", response_model=PromptEmbedding)
@Access.KEY
async def embed_prompt(body: PromptEmbeddingBody, service: TheService) -> Response:
    """One vector, not normalised. A prompt that is too long is cut."""
    job = Embed([body.prompt] if body.prompt else [], normalize=-1, truncate=True)
    result = await _embed(service, await _ready(service, body), body, job)
    reply: PromptEmbedding = {"embedding": Vector(result.vectors[0] if result.vectors else b"")}
    if result.truncated:
        reply["truncated"] = True
    return await vectors_response(reply, result)


async def _ready(service: Service, body: ModelBody) -> ServedModel:
    model = await service.pool.choose(body.model, "embed")
    body.keep(model)
    return model


async def _embed(
    service: Service, model: ServedModel, body: PromptedBody, job: Embed
) -> Embeddings:
    if not job.inputs:
        return Embeddings(model.name, [], 0, [])
    job.prompt_name = await body.prompt_for(model)
    return await service.embed(model.name, job)
