"""The FastAPI app."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from corral.api import errors, rerank, status, tokens
from corral.api.guard import Guard
from corral.api.openai import chat, completions, embeddings, models
from corral.errors import CorralError
from corral.service.service import Service

_ROUTES = (chat, completions, embeddings, rerank, models, tokens, status)


def create_app(service: Service, api_key: str | None) -> FastAPI:
    app = FastAPI(
        title="corral",
        summary="An OpenAI-compatible inference server for local models",
        version=version("corral"),
        redoc_url=None,
        responses=errors.DOCUMENTED,
    )
    app.state.service = service
    app.add_middleware(Guard, api_key=api_key)
    for kind in (CorralError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, errors.handle_error)
    for module in _ROUTES:
        app.include_router(module.router)
    return app
