"""`/api/pull`, `/api/copy` and `/api/delete`."""

from collections.abc import AsyncIterator
from typing import NotRequired

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.ollama.reply import STREAMS, LineStream, encode_lines
from corral.api.ollama.tools import GoBody
from corral.service.store import LONGEST_NAME, Report

router = APIRouter(prefix="/api", route_class=JsonRoute, tags=["Ollama"])


class DeleteBody(GoBody):
    inert = frozenset({"name"})

    model: str = Field(max_length=LONGEST_NAME, validation_alias=AliasChoices("model", "name"))


class PullBody(DeleteBody):
    inert = DeleteBody.inert | {"insecure", "password", "username"}

    stream: bool = True


class CopyBody(GoBody):
    source: str = Field(max_length=LONGEST_NAME)
    destination: str = Field(max_length=LONGEST_NAME)


class PullProgress(TypedDict):
    status: str
    digest: NotRequired[str]
    total: NotRequired[int]
    completed: NotRequired[int]


_SUCCESS: PullProgress = {"status": "success"}


@router.post("/pull", response_model=PullProgress, responses=STREAMS)
@Access.ADMIN
async def pull(body: PullBody, service: TheService) -> Response:
    """Download a Hugging Face repository's model, or update one that was pulled."""
    reports = service.store.pull(body.model)
    if body.stream:
        return LineStream(_lines(reports))
    async for _ in reports:
        pass
    return Json(_SUCCESS)


@router.post("/copy", response_class=Response)
@Access.ADMIN
async def copy(body: CopyBody, service: TheService) -> None:
    """Give a pulled model one more name."""
    await service.store.copy(body.source, body.destination)


@router.delete("/delete", response_class=Response)
@Access.ADMIN
async def delete(body: DeleteBody, service: TheService) -> None:
    """Take a name from a pulled model. Its files go with its last name."""
    await service.store.delete(body.model)


async def _lines(reports: AsyncIterator[Report]) -> AsyncIterator[bytes]:
    async for report in reports:
        line: PullProgress = {"status": report.title}
        if report.total_bytes:
            # Clients draw one bar for each digest, and label the bar with it.
            digest = report.title.removeprefix("Downloading ")
            line |= {"digest": digest, "total": report.total_bytes, "completed": report.done_bytes}
        yield encode_lines([line])
    yield encode_lines([_SUCCESS])
