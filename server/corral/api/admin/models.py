"""`/models`, `/models/load`, `/models/unload` and `/models/sse`, as in llama-server's router."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal, NotRequired

from fastapi import APIRouter, Depends, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core.access import Access
from corral.api.core.replies import (
    Body,
    EventStream,
    Json,
    JsonRoute,
    TheService,
    Unsupported,
    event,
)
from corral.api.openai.models import ModelMeta, card_of
from corral.config.durations import Duration
from corral.errors import Busy
from corral.pool.feed import Phase, State
from corral.pool.model import ServedModel
from corral.pool.models import Pool
from corral.protocol import Ability
from corral.service.context import VISIT

router = APIRouter(route_class=JsonRoute, tags=["Models"])

MOST_FOLLOWERS = 64
"""Of `/models/sse`, for each key. Every change is written to each of them."""

_STAGE = "text_model"
_followers: Counter[str] = Counter()


class UnloadBody(Body):
    model: str = Field(min_length=1)


class LoadBody(UnloadBody):
    unsupported: ClassVar[Unsupported] = {"extra_args": ([],)}

    keep_alive: Duration | None = Field(None, description="Holds until it is next unloaded.")
    pinned: bool | None = Field(None, description="Keeps it loaded until it is told to unload.")


class Success(TypedDict):
    success: Literal[True]


class Progress(TypedDict):
    stages: list[str]
    current: str
    value: float


class Particulars(TypedDict, total=False):
    progress: Progress
    failed: bool
    error: str


class ModelStatus(Particulars):
    value: Phase


class PooledModel(TypedDict):
    """Also has the other fields of `/v1/models`."""

    id: str
    status: ModelStatus
    pinned: bool
    expires_at: float | None
    capabilities: NotRequired[list[Ability]]
    meta: NotRequired[ModelMeta]


class PooledModels(TypedDict):
    object: Literal["list"]
    data: list[PooledModel]


async def _count_follower() -> AsyncIterator[None]:
    if _followers[caller := VISIT.get().caller] >= MOST_FOLLOWERS:
        message = f"This key already has {MOST_FOLLOWERS} open streams of /models/sse."
        raise Busy(message, code="rate_limit_exceeded")
    _followers[caller] += 1
    try:
        yield
    finally:
        _followers[caller] -= 1


@router.get("/models", response_model=PooledModels)
@Access.KEY
async def list_pool(service: TheService) -> Response:
    """Every model, with whether it is loaded and how long it stays."""
    return Json({"object": "list", "data": [await _card(each) for each in service.pool.listed()]})


@router.post("/models/load")
@Access.ADMIN
async def load_model(body: LoadBody, service: TheService) -> Success:
    """Answers once the model is loaded. It must be one that `/models` lists."""
    instance = service.pool.named(body.model).instance
    await instance.load()
    if body.pinned is not None:
        instance.usage.pin(body.pinned)
    if body.keep_alive is not None:
        instance.usage.keep_for(body.keep_alive)
    return {"success": True}


@router.post("/models/unload")
@Access.ADMIN
async def unload_model(body: UnloadBody, service: TheService) -> Success:
    """Answers once the model has left, pinned or not. Its requests first get time to finish."""
    await service.pool.named(body.model).instance.unload()
    return {"success": True}


@router.get(
    "/models/sse",
    dependencies=[Depends(_count_follower)],
    response_class=Response,
    responses={200: {"content": {EventStream.media_type: {}}}},
)
@Access.KEY
async def follow_models(service: TheService) -> Response:
    """A `model_status` event for each model as it is now, then one for each change."""
    return EventStream(_events(service.pool))


async def _events(pool: Pool) -> AsyncIterator[bytes]:
    async for name, state in pool.changes():
        data = {"status": state.phase, **_particulars(state)}
        yield event({"model": name, "event": "model_status", "data": data})


async def _card(model: ServedModel) -> dict[str, Any]:
    card = await card_of(model, None)
    state, usage = model.instance.state, model.instance.usage
    return {
        **card,
        "status": {"value": state.phase, **_particulars(state)},
        "pinned": usage.pinned,
        "expires_at": usage.expires_at if model.loaded else None,
    }


def _particulars(state: State) -> Particulars:
    if state.phase == "loading":
        return {"progress": {"stages": [_STAGE], "current": _STAGE, "value": state.progress}}
    return {"failed": True, "error": state.error} if state.error else {}
