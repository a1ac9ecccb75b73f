"""`/usage`: tokens by key, model and day."""

from datetime import date
from typing import Annotated, Literal, NotRequired

from fastapi import APIRouter, Query, Response
from typing_extensions import TypedDict

from corral.api.core import Access, Json, TheService
from corral.service.accounts.usage import COLUMNS, Column, UsageQuery

router = APIRouter(tags=["Inspect"])


class UsageRow(TypedDict):
    day: NotRequired[date]
    key: NotRequired[str]
    model: NotRequired[str]
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class UsageReport(TypedDict):
    object: Literal["list"]
    data: list[UsageRow]


@router.get("/usage", response_model=UsageReport)
@Access.ADMIN
async def usage(
    service: TheService,
    since: date | None = None,
    until: date | None = None,
    key: Annotated[str | None, Query(description="A key's name.")] = None,
    model: str | None = None,
    by: Annotated[tuple[Column, ...], Query(description="The columns to keep apart.")] = COLUMNS,
) -> Response:
    """Tokens by key, model and day. Days are in UTC, and both ends are included."""
    rows = await service.usage.report(UsageQuery(since, until, key, model, by))
    return Json({"object": "list", "data": rows})
