"""`/` and `/console/`. The page and its files hold no data, so they need no key."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field

from corral.api.console.index import index_page
from corral.api.core import Access, Body, JsonRoute, TheService

_MOST_MARKDOWN_CHARACTERS = 2**18

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # Browsers must not mix the files of two releases.
}

_files = StaticFiles(directory=Path(__file__).with_name("static"))

router = APIRouter(route_class=JsonRoute, include_in_schema=False)


class MarkdownBody(Body):
    text: str = Field(max_length=_MOST_MARKDOWN_CHARACTERS)


@router.api_route("/", methods=["GET", "HEAD"])
@Access.PUBLIC
async def root(accept: Annotated[str, Header()] = "") -> Response:
    """The page for a browser. Ollama's clients probe here, and many compare the exact words."""
    response: Response
    if "text/html" in accept:
        response = HTMLResponse(index_page(), headers=_HEADERS)
    else:
        response = PlainTextResponse("Ollama is running")
    response.headers.add_vary_header("accept")
    return response


@router.api_route("/console", methods=["GET", "HEAD"])
@Access.PUBLIC
async def to_page() -> Response:
    return RedirectResponse("./")


@router.post("/console/markdown")
@Access.KEY
async def format_markdown(body: MarkdownBody, service: TheService) -> Response:
    return Response(await service.markdown_tree(body.text), media_type="application/json")


@router.api_route("/console/{path:path}", methods=["GET", "HEAD"])
@Access.PUBLIC
async def static_file(path: str, request: Request) -> Response:
    if not path:
        return RedirectResponse("../")
    response = await _files.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
