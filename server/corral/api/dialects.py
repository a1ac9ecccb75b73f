"""Every API that corral speaks. A new one is a package, and a row here."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from fastapi import APIRouter
from fastapi.routing import APIRoute

from corral.api import admin, llamacpp, ollama, openai
from corral.api.anthropic import routes as anthropic
from corral.api.anthropic.reply import error_body as anthropic_error
from corral.api.core import JsonRoute
from corral.api.core.errors import error_body as openai_error
from corral.api.ollama.reply import error_body as ollama_error
from corral.api.openai.responses import routes as responses
from corral.api.openai.transcriptions import routes as transcriptions
from corral.errors import CorralError


class Dialect(NamedTuple):
    prefix: str
    """`error_body` formats the failures of every path that has this prefix."""
    error_body: Callable[[CorralError, int], object]
    routes: tuple[ModuleType, ...]
    """Modules that each have a `router`."""


DIALECTS = (
    Dialect("/v1/messages", anthropic_error, (anthropic,)),
    Dialect("/api/", ollama_error, ollama.ROUTES),
    Dialect("", openai_error, openai.ROUTES + llamacpp.ROUTES + admin.ROUTES),
)

ALIASES = APIRouter(route_class=JsonRoute, include_in_schema=False)
"""llama-server's other paths for the routes of other dialects."""
ALIASES.post("/chat/completions")(openai.chat.create_chat_completion)
ALIASES.post("/responses")(responses.create_response)
ALIASES.post("/responses/input_tokens")(responses.count_input_tokens)
ALIASES.add_api_route(
    "/audio/transcriptions",
    transcriptions.transcriptions,
    methods=["POST"],
    route_class_override=APIRoute,  # Its body is a form, which needs its Content-Type.
)
ALIASES.get("/v1/health")(admin.status.health)


def dialect_of(path: str) -> Dialect:
    return next(dialect for dialect in DIALECTS if path.startswith(dialect.prefix))
