"""The FastAPI app."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException

from corral.api.console import routes as console
from corral.api.core import Access
from corral.api.core.access import AccessTable
from corral.api.core.errors import Error
from corral.api.dialects import ALIASES, DIALECTS
from corral.api.middleware.error_handler import handle_error
from corral.api.middleware.guard import Guard
from corral.api.middleware.origins import Cors
from corral.api.middleware.request_log import RequestLog
from corral.errors import CorralError
from corral.service import Runtime

_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request is at fault. Each API has its own shape."},
    "5XX": {"model": Error, "description": "503 while a model loads or after its worker stopped."},
}


def create_app(runtime: Runtime) -> FastAPI:
    app = FastAPI(
        title="corral",
        summary="An OpenAI-compatible inference server for local models",
        version=version("corral"),
        redoc_url=None,
        strict_content_type=False,  # `JsonRoute` relies on this. The guard checks origins.
        responses=_FAILURES,
    )
    app.state.runtime = runtime
    for route in iter_route_contexts(app.routes):  # These are FastAPI's own: /docs and its schema.
        assert route.endpoint
        Access.KEY(route.endpoint)
    for dialect in reversed(DIALECTS):
        for module in dialect.routes:
            app.include_router(module.router)
    app.include_router(ALIASES)
    app.include_router(console.router)
    access = AccessTable(app.routes)
    app.add_middleware(Guard, runtime=runtime, access=access)
    app.add_middleware(Cors, runtime=runtime)  # It wraps the guard, as a preflight carries no key.
    app.add_middleware(RequestLog)
    for kind in (CorralError, RequestValidationError, HTTPException, RecursionError):
        app.add_exception_handler(kind, handle_error)
    return app
