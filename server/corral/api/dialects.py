"""Every API that corral speaks. A new one is a package, and a row here."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from fastapi import APIRouter

from corral.api.admin import models as admin_models
from corral.api.admin import status
from corral.api.anthropic import errors as anthropic_errors
from corral.api.anthropic import routes as anthropic
from corral.api.core import JsonRoute
from corral.api.core import errors as openai_errors
from corral.api.llamacpp import (
    adapters,
    completion,
    embedding,
    info,
    props,
    states,
    template,
    tokens,
)
from corral.api.ollama import embedding as ollama_embedding
from corral.api.ollama import generation as ollama_generation
from corral.api.ollama import models as ollama_models
from corral.api.ollama import reply as ollama_reply
from corral.api.openai import (
    chat,
    completions,
    decisions,
    embeddings,
    models,
    render,
    rerank,
    speech,
)
from corral.api.openai.responses import routes as responses
from corral.errors import CorralError


class Dialect(NamedTuple):
    prefix: str
    """`error_body` formats the failures of every path that has this prefix."""
    error_body: Callable[[CorralError, int], object]
    routers: tuple[APIRouter, ...]


def _routers(*modules: ModuleType) -> tuple[APIRouter, ...]:
    return tuple(module.router for module in modules)


_ALIASES = APIRouter(route_class=JsonRoute, include_in_schema=False)
"""llama-server's other paths for the routes of other dialects."""
_ALIASES.post("/chat/completions")(chat.create_chat_completion)
_ALIASES.post("/responses")(responses.create_response)
_ALIASES.post("/responses/input_tokens")(responses.count_input_tokens)
_ALIASES.get("/v1/health")(status.health)

_OPENAI = _routers(chat, completions, responses, embeddings, rerank, speech, decisions, models)
_ADMIN = _routers(admin_models, status)
_LLAMACPP = _routers(tokens, completion, embedding, template, props, info, adapters, states)
_OLLAMA = _routers(ollama_generation, ollama_embedding, ollama_models)

DIALECTS = (
    Dialect("/v1/messages", anthropic_errors.error_body, _routers(anthropic)),
    Dialect("/api/", ollama_reply.error_body, _OLLAMA),
    Dialect("", openai_errors.error_body, (*_OPENAI, *_ADMIN, *_LLAMACPP, _ALIASES, render.router)),
)


def dialect_of(path: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if path.startswith(dialect.prefix))
