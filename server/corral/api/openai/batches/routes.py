"""`/v1/batches`, and the admin's list of all batches."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import Field, TypeAdapter

from corral.api.core import Access, Body, Json, JsonRoute, TheService
from corral.api.openai.batches.catalog import LIFETIME_SECONDS, Entry
from corral.api.openai.batches.files import Expiry
from corral.api.openai.batches.runner import Runner, TheRunner
from corral.api.openai.batches.shapes import Batch, Endpoint, KeysBatch, Page, new_id, now, page
from corral.config.durations import Duration
from corral.errors import InvalidRequest

_seconds_in = TypeAdapter[float](Duration).validate_python

_Limit = Annotated[int, Query(ge=1, le=100)]
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]

router = APIRouter(route_class=JsonRoute, tags=["Batches"])


class BatchBody(Body):
    input_file_id: str
    endpoint: Endpoint
    completion_window: str = Field(
        "24h", pattern=r"^[1-9][0-9]{0,6}[smhd]$", description="Such as 90m, 24h or 30d."
    )
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: Expiry = Expiry()

    def window_seconds(self) -> int:
        if (seconds := _seconds_in(self.completion_window)) > LIFETIME_SECONDS:
            raise InvalidRequest("completion_window is at most 30d.", param="completion_window")
        return int(seconds)


@router.post("/v1/batches", response_model=Batch)
@Access.KEY
async def create_batch(body: BatchBody, service: TheService, runner: TheRunner) -> Response:
    """Run the requests of a file, behind all interactive ones."""
    batch = Batch(
        id=new_id("batch_"),
        created_at=(created_at := now()),
        expires_at=created_at + body.window_seconds(),
        **body.model_dump(include={"input_file_id", "endpoint", "completion_window", "metadata"}),
    )
    server, seconds = runner.background, body.output_expires_after.seconds
    entry = Entry(batch, service.context.caller, server.address, server.models, seconds)
    await runner.catalog.add_batch(entry)
    runner.wake()
    return Json(batch.model_dump())


@router.get("/v1/batches", response_model=Page[Batch])
@Access.KEY
async def list_batches(
    service: TheService, runner: TheRunner, after: str | None = None, limit: _Limit = 20
) -> Response:
    """This key's batches, newest first."""
    entries = await runner.catalog.batches(service.context.caller, after or None, limit + 1)
    return Json(page([entry.batch for entry in entries], limit))


@router.get("/v1/batches/{batch_id}", response_model=Batch)
@Access.KEY
async def retrieve_batch(batch_id: str, service: TheService, runner: TheRunner) -> Response:
    """A batch's status and counts."""
    batch = await runner.catalog.batch(service.context.caller, batch_id)
    if not batch.ended_at:  # Another server may have taken it, and been killed since.
        runner.wake_if_idle()
    return Json(batch.model_dump())


@router.post("/v1/batches/{batch_id}/cancel", response_model=Batch)
@Access.KEY
async def cancel_batch(batch_id: str, service: TheService, runner: TheRunner) -> Response:
    """Stop a batch. Its files then have the results so far, and an error for each other line."""
    return Json((await _cancel(runner, service.context.caller, batch_id)).model_dump())


@router.get("/status/batches", response_model=Page[KeysBatch])
@Access.ADMIN
async def list_all_batches(
    runner: TheRunner, after: str | None = None, limit: _Limit = 20
) -> Response:
    """Every key's batches, newest first, without any of their text."""
    entries = await runner.catalog.batches(None, after or None, limit + 1)
    name_of = runner.background.key_name
    return Json(page([KeysBatch(key=name_of(e.caller), **dict(e.batch)) for e in entries], limit))


@router.post("/status/batches/{batch_id}/cancel", response_model=KeysBatch)
@Access.ADMIN
async def cancel_any_batch(batch_id: str, runner: TheRunner) -> Response:
    """Stop any key's batch. Its results so far stay that key's."""
    caller = await runner.catalog.caller_of(batch_id)
    batch = await _cancel(runner, caller, batch_id)
    return Json(KeysBatch(key=runner.background.key_name(caller), **dict(batch)).model_dump())


async def _cancel(runner: Runner, caller: str, batch_id: str) -> Batch:
    def cancel(batch: Batch) -> None:
        if batch.status in ("validating", "in_progress"):
            batch.enter("cancelling")
        elif not batch.cancelling_at:
            message = f"The batch is {batch.status}, so it is too late to cancel it."
            raise InvalidRequest(message, code="batch_not_cancellable")

    batch = await runner.catalog.change(caller, batch_id, cancel)
    runner.wake()
    return batch
