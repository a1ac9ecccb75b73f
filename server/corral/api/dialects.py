"""Every API that corral speaks. A new one is a package, and a row here."""

from collections.abc import Callable
from typing import NamedTuple

from fastapi import APIRouter

from corral.api.admin import models as pool
from corral.api.admin import status
from corral.api.anthropic import errors as anthropic_errors
from corral.api.anthropic import routes as anthropic
from corral.api.core import errors as openai_errors
from corral.api.llamacpp import routes as llamacpp
from corral.api.llamacpp import tokens
from corral.api.ollama import errors as ollama_errors
from corral.api.ollama import routes as ollama
from corral.api.openai import chat, completions, decisions, embeddings, models, rerank, speech
from corral.api.openai import render as routers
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

DIALECTS = (
    Dialect("/v1/messages", anthropic_errors.error_body, (anthropic.router,)),
    Dialect("/api/", ollama_errors.error_body, (ollama.router,)),
    Dialect("", openai_errors.error_body, tuple(module.router for module in _OPENAI_STYLE)),
)


def dialect_of(path: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if path.startswith(dialect.prefix))
