"""Every API that corral speaks. A new one is a package, and a row here."""

from collections.abc import Callable
from typing import NamedTuple

from fastapi import APIRouter

from corral.api import decisions, pool, rerank, routers, status, tokens
from corral.api.access import Access
from corral.api.anthropic import errors as anthropic_errors
from corral.api.anthropic import routes as anthropic
from corral.api.llamacpp import embedding as llamacpp_embedding
from corral.api.llamacpp import routes as llamacpp
from corral.api.ollama import embedding as ollama_embedding
from corral.api.ollama import errors as ollama_errors
from corral.api.ollama import models as ollama_models
from corral.api.ollama import routes as ollama
from corral.api.openai import chat, completions, embeddings, models, speech
from corral.api.openai import errors as openai_errors
from corral.api.openai.responses import routes as responses
from corral.errors import CorralError


class Dialect(NamedTuple):
    prefix: str
    """Failures on paths that begin so are worded by `error_body`."""
    error_body: Callable[[CorralError, int], object]
    routers: tuple[APIRouter, ...]


_OPENAI_STYLE = (
    chat,
    completions,
    responses,
    embeddings,
    rerank,
    speech,
    decisions,
    models,
    pool,
    tokens,
    status,
    llamacpp,
    routers,
)

_ACCESS: dict[Access, tuple[Callable[..., object], ...]] = {
    Access.PUBLIC: (status.health,),
    Access.KEY: (
        *(status.server_status, status.slots, status.list_devices),
        *(pool.list_pool, pool.follow_models, models.list_models, models.retrieve_model),
        *(embeddings.create_embeddings, llamacpp_embedding.embed, rerank.rerank, rerank.rerank_v2),
        *(ollama_embedding.embed, ollama_embedding.embed_prompt, ollama_models.show),
        *(ollama_models.list_tags, ollama_models.list_running, ollama_models.api_version),
    ),
    Access.ADMIN: (pool.load_model, pool.unload_model),
}
"""For the endpoints that do not declare it themselves."""

for _access, _endpoints in _ACCESS.items():
    for _endpoint in _endpoints:
        _access(_endpoint)

DIALECTS = (
    Dialect("/v1/messages", anthropic_errors.error_body, (anthropic.router,)),
    Dialect("/api/", ollama_errors.error_body, (ollama.router,)),
    Dialect("", openai_errors.error_body, tuple(module.router for module in _OPENAI_STYLE)),
)


def dialect_of(path: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if path.startswith(dialect.prefix))
