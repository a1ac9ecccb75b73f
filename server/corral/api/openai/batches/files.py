"""`/v1/files`: the requests of batches, and their results."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import Field

from corral.api.core import Access, Body, Json, TheService
from corral.api.openai.batches.catalog import LIFETIME_SECONDS, MOST_FILES
from corral.api.openai.batches.database import storage_errors
from corral.api.openai.batches.runner import TheRunner
from corral.api.openai.batches.shapes import DeletedFile, File, Page, page
from corral.api.openai.forms import least_file_size, read_form
from corral.errors import TooLarge

MOST_FILE_BYTES = 512 * 2**20

_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"const": "batch"},
        "expires_after[anchor]": {"const": "created_at"},
        "expires_after[seconds]": {"type": "integer"},
    },
}
_FORM = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}
_JSONL: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}

router = APIRouter(prefix="/v1/files", tags=["Batches"])


class Expiry(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(LIFETIME_SECONDS, ge=3600, le=LIFETIME_SECONDS)


class _Form(Body):
    file: str
    purpose: Literal["batch"]
    expires_after: Expiry = Expiry()


@router.post("", response_model=File, openapi_extra={"requestBody": _FORM})
@Access.UPLOAD
async def create_file(request: Request, service: TheService, runner: TheRunner) -> Response:
    """Upload a JSONL file of requests, for a batch to run."""
    caller, catalog = service.context.caller, runner.catalog
    _check_size(least_size := least_file_size(request))
    async with runner.uploads[caller]:
        await catalog.check_room(caller, least_size)
        with storage_errors(), catalog.new_file() as new_file:

            async def write(piece: bytes) -> None:
                _check_size(new_file.content.tell() + len(piece))
                await asyncio.to_thread(new_file.content.write, piece)

            form = await read_form(request, _Form, write, "-F purpose=batch -F file=@in.jsonl")
            seconds = form.expires_after.seconds
            file = await asyncio.to_thread(new_file.finish, form.file, form.purpose, seconds)
            await catalog.add_file(caller, file)
    return Json(file.model_dump())


def _check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        message = f"The file is over the limit of {MOST_FILE_BYTES >> 20} MiB. Split it."
        raise TooLarge(message, param="file")


@router.get("", response_model=Page[File])
@Access.KEY
async def list_files(
    service: TheService,
    runner: TheRunner,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=MOST_FILES)] = MOST_FILES,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """This key's files."""
    found = await runner.catalog.files(
        service.context.caller, purpose, after or None, limit + 1, newest_first=order == "desc"
    )
    return Json(page(found, limit))


@router.get("/{file_id}", response_model=File)
@Access.KEY
async def retrieve_file(file_id: str, service: TheService, runner: TheRunner) -> Response:
    """A file's name, size and expiry."""
    return Json((await runner.catalog.file(service.context.caller, file_id)).model_dump())


@router.get("/{file_id}/content", response_class=Response, responses=_JSONL)
@Access.KEY
async def retrieve_file_content(file_id: str, service: TheService, runner: TheRunner) -> Response:
    """A file's bytes."""
    file = await runner.catalog.file(service.context.caller, file_id)
    with storage_errors():
        stat = (path := runner.catalog.path_of(file.id)).stat()
    # The type is fixed, since a browser would run a file that its name passed off as a web page.
    return FileResponse(
        path, media_type="application/octet-stream", filename=file.filename, stat_result=stat
    )


@router.delete("/{file_id}", response_model=DeletedFile)
@Access.KEY
async def delete_file(file_id: str, service: TheService, runner: TheRunner) -> Response:
    """Delete a file. A batch that was made from it runs to its end."""
    await runner.catalog.delete_file(service.context.caller, file_id)
    return Json(DeletedFile(id=file_id).model_dump())
