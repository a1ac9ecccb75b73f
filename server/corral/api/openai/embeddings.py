"""`/v1/embeddings`."""

import base64
from typing import ClassVar, Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.core.access import Access
from corral.api.core.replies import JsonRoute, TheService, Unsupported
from corral.api.core.requests.embedding import PromptedBody
from corral.api.core.requests.texts import Texts, as_list
from corral.api.core.vectors import FloatList, Vector, vectors_response
from corral.config.sampling import INT32_MAX
from corral.errors import InvalidRequest
from corral.protocol import Embed
from corral.service.service import Embeddings, Service

router = APIRouter(route_class=JsonRoute, tags=["Encode"])


class EmbeddingBody(PromptedBody):
    unsupported: ClassVar[Unsupported] = {
        "truncate_prompt_tokens": (),
        "late_chunking": (False,),
        "return_multivector": (False,),
        "output_dtype": ("float",),
    }
    inert = frozenset({"user"})

    model: str | None = None
    input: Texts
    own_token_ids: bool = Field(
        False, description="Says that token ids in `input` are from this model's tokenizer."
    )
    encoding_format: Literal["float", "base64"] = Field(
        "float", validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    dimensions: int | None = Field(
        None,
        ge=1,
        le=INT32_MAX,
        validation_alias=AliasChoices("dimensions", "output_dimension"),
        description="Keeps this many leading values, then normalises.",
    )
    embd_normalize: int = Field(
        2, ge=-1, le=64, description="-1 is raw, 0 scales to int16's range, and p is the p-norm."
    )
    normalized: bool = Field(True, description="false is an `embd_normalize` of -1.")
    truncate: Literal[True, False, "END", "NONE"] = Field(
        False,
        validation_alias=AliasChoices("truncate", "truncation"),
        description="true or `END` cuts an input that is too long, instead of refusing it.",
    )

    async def embed(self, service: Service) -> Embeddings:
        inputs = as_list(self.input)
        if not isinstance(inputs[0], str) and not self.own_token_ids:
            # Nothing in a list of ids tells whose they are, and OpenAI's API means OpenAI's.
            raise InvalidRequest(
                "input holds token ids, which in OpenAI's API are those of OpenAI's tokenizer and "
                "are other words to this model. Send text: in LangChain, give OpenAIEmbeddings "
                "check_embedding_ctx_length=False. If the ids are this model's own, as /tokenize "
                'gives them, add "own_token_ids": true.',
                param="input",
                code="foreign_token_ids",
            )
        norm = self.embd_normalize if self.normalized else -1
        job = Embed(inputs, self.dimensions, norm, truncate=self.truncate in (True, "END"))
        model = await service.pool.choose(self.model, "embed")
        job.prompt_name = await self.prompt_for(model)
        return await service.embed(model.name, job)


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
    return await vectors_response(reply, result)


def _base64(vector: bytes) -> str:
    return base64.b64encode(vector).decode()
