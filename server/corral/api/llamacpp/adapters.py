"""`/lora-adapters`."""

from fastapi import APIRouter, Response
from pydantic import RootModel
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.requests.generation import AdapterScale

router = APIRouter(route_class=JsonRoute, tags=["llama-server"])


class AdapterCard(TypedDict):
    id: int
    name: str | None
    scale: float


class AdapterCards(RootModel[list[AdapterCard]]):
    """A model's adapters. One with a scale of 0 is off."""


class AdaptersSet(TypedDict):
    success: bool


@router.get("/lora-adapters", response_model=AdapterCards)
@Access.KEY
async def list_adapters(service: TheService, model: str | None = None) -> Response:
    """A model's adapters, with the scales of a request that gives no `lora`."""
    chosen = await service.models.choose(model, "complete")
    scales = dict(chosen.adapters)
    listed = enumerate(chosen.settings.lora_list)
    return Json([AdapterCard(id=at, name=a.name, scale=scales.get(at, 0.0)) for at, a in listed])


@router.post("/lora-adapters")
@Access.ADMIN
async def set_adapters(
    body: list[AdapterScale], service: TheService, model: str | None = None
) -> AdaptersSet:
    """Set the scales for later requests to this model. Adapters that are left out are off."""
    await service.models.set_adapters(model, ((each.id, each.scale) for each in body))
    return {"success": True}
