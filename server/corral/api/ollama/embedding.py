"""`/api/embed`, and the older `/api/embeddings`."""

from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.requests.embedding import PromptedBody
from corral.api.core.requests.texts import MOST_TEXTS, as_list
from corral.api.core.vectors import FloatList, Vector
from corral.api.ollama.reply import waited_ns
from corral.api.ollama.request import ModelBody
from corral.config.sampling import INT32_MAX
from corral.protocol.values import Text
from corral.service import Embeddings, ModelDescription, Service

router = APIRouter(prefix="/api", route_class=JsonRoute, tags=["Ollama"])


class _EmbedderBody(ModelBody, PromptedBody):
    """The fields that both routes take."""

    async def loaded_model(self, service: Service) -> ModelDescription:
        model = await service.models.choose(self.model, "embed")
        service.models.keep_for(model.name, self.keep_alive)
        return model

    async def embed(
        self, service: Service, model: ModelDescription, inputs: list[Text], **options: Any
    ) -> Embeddings:
        if not inputs:
            return Embeddings(model.name, [], 0, [])
        prompt_name = await self.prompt_for(model)
        return await service.embed(model.name, inputs, prompt_name=prompt_name, **options)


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
    model = await body.loaded_model(service)
    load_ns = waited_ns(service.context)
    inputs = as_list(body.input) if body.input else []
    dimensions = body.dimensions or None
    result = await body.embed(service, model, inputs, dimensions=dimensions, truncate=body.truncate)
    reply: EmbedResponse = {
        "model": body.model or result.model,
        "embeddings": list(map(Vector, result.vectors)),
        "total_duration": waited_ns(service.context),
        "load_duration": load_ns,
        "prompt_eval_count": result.prompt_tokens,
    }
    if result.truncated:
        reply["truncated"] = result.truncated
    return Json(reply)


@router.post("/embeddings", response_model=PromptEmbedding)
@Access.KEY
async def embed_prompt(body: PromptEmbeddingBody, service: TheService) -> Response:
    """One vector, not normalised. A prompt that is too long is cut."""
    model, inputs = await body.loaded_model(service), as_list(body.prompt) if body.prompt else []
    result = await body.embed(service, model, inputs, normalize=-1, truncate=True)
    reply: PromptEmbedding = {"embedding": Vector(result.vectors[0] if result.vectors else b"")}
    if result.truncated:
        reply["truncated"] = True
    return Json(reply)
