"""`/models`, `/models/load`, `/models/unload` and `/models/sse`, as in llama-server's router."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Literal, NotRequired

from fastapi import APIRouter, Depends, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core import MAY_STREAM, Access, Body, Json, JsonRoute, TheService, Unsupported
from corral.api.core.model_card import ModelMeta, card_of
from corral.api.core.replies import EventStream, event
from corral.config.durations import Duration
from corral.errors import Busy
from corral.protocol.values import Ability
from corral.service import ModelDescription, Service
from corral.service.models import LoadStatus, Phase

router = APIRouter(route_class=JsonRoute, tags=["Models"])

MOST_FOLLOWERS = 64
"""How many streams of `/models/sse` one key may have. Every change is written to each."""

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
    unloading: NotRequired[Literal[True]]
    """It has been told to unload, and its requests are finishing."""


class PooledModel(TypedDict):
    """A model and its state. It also has the other fields of `/v1/models`."""

    id: str
    status: ModelStatus
    aliases: list[str]
    pinned: bool
    expires_at: float | None
    open_requests: int
    capabilities: NotRequired[list[Ability]]
    meta: NotRequired[ModelMeta]


class PooledModels(TypedDict):
    object: Literal["list"]
    data: list[PooledModel]


async def _count_follower(service: TheService) -> AsyncIterator[None]:
    if _followers[caller := service.context.caller] >= MOST_FOLLOWERS:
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
    cards = [await _card(model) for model in service.models.listed(aliases=False)]
    return Json({"object": "list", "data": cards})


@router.post("/models/load")
@Access.ADMIN
async def load_model(body: LoadBody, service: TheService) -> Success:
    """Answers once the model is loaded. It must be one that `/models` lists."""
    await service.models.load(body.model, body.pinned, body.keep_alive)
    return {"success": True}


@router.post("/models/unload")
@Access.ADMIN
async def unload_model(body: UnloadBody, service: TheService) -> Success:
    """Answers once the model has left, pinned or not. Its requests first get time to finish."""
    await service.models.unload(body.model)
    return {"success": True}


@router.get(
    "/models/sse",
    dependencies=[Depends(_count_follower)],
    response_class=Response,
    responses=MAY_STREAM,
)
@Access.KEY
async def follow_models(service: TheService) -> Response:
    """A `model_status` event for each model as it is now, then one for each change."""
    return EventStream(_events(service))


async def _events(service: Service) -> AsyncIterator[bytes]:
    async for name, state in service.models.changes():
        data = {"status": state.phase, **_details(state)}
        yield event({"model": name, "event": "model_status", "data": data})


async def _card(model: ModelDescription) -> dict[str, Any]:
    status = {"value": model.state.phase, **_details(model.state)}
    if model.is_unloading:
        status["unloading"] = True
    return {
        **await card_of(model, None),
        "status": status,
        "aliases": model.aliases,
        "pinned": model.pinned,
        "expires_at": model.expires_at,
        "open_requests": model.open_requests,
    }


def _details(state: LoadStatus) -> Particulars:
    if state.phase == "loading":
        return {"progress": {"stages": [_STAGE], "current": _STAGE, "value": state.progress}}
    return {"failed": True, "error": state.error} if state.error else {}
