"""`/v1/models`."""

from typing import Literal, NotRequired

from fastapi import APIRouter
from typing_extensions import TypedDict

from corral.api.http import TheService
from corral.pool.models import Model
from corral.protocol import Ability

router = APIRouter(tags=["Inspect"])


class ModelMeta(TypedDict):
    architecture: str
    n_params: int
    size: int
    n_embd: int
    n_ctx: int
    n_ctx_train: int


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    status: Literal["loading", "ready"]
    capabilities: NotRequired[list[Ability]]
    meta: NotRequired[ModelMeta]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


@router.get("/v1/models")
async def list_models(service: TheService) -> ModelList:
    """Every model that this server has."""
    return {"object": "list", "data": list(map(_card, service.pool.models.values()))}


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, service: TheService) -> ModelCard:
    """One model, by its name."""
    return _card(service.pool.named(model))


def _card(model: Model) -> ModelCard:
    card: ModelCard = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "corral",
        "status": "ready" if model.loaded else "loading",
    }
    if model.loaded:
        facts = model.facts
        card["capabilities"] = facts.abilities
        card["meta"] = {
            "architecture": facts.architecture,
            "n_params": facts.parameters,
            "size": facts.size,
            "n_embd": facts.dimensions,
            "n_ctx": facts.ctx_size,
            "n_ctx_train": facts.trained_ctx_size,
        }
    return card
