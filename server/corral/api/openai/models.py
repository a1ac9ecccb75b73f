"""`/v1/models`. Anthropic's clients use the same paths, so replies have their fields too."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal, NotRequired, TypeAlias

from fastapi import APIRouter, Header
from typing_extensions import TypedDict

from corral.api.core.access import Access
from corral.api.core.replies import TheService
from corral.errors import CorralError
from corral.pool.feed import Phase
from corral.pool.model import ServedModel
from corral.protocol import Ability

router = APIRouter(tags=["Inspect"])

AnthropicVersion = Annotated[
    str | None,
    Header(description="Leaves out `capabilities`, which Anthropic's clients read as an object."),
]


Readiness: TypeAlias = Literal["loading", "ready", "unloaded"]
_STATUSES: dict[Phase, Readiness] = {
    "downloading": "loading",
    "loading": "loading",
    "loaded": "ready",
    "unloaded": "unloaded",
}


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
    status: Readiness
    capabilities: NotRequired[list[Ability]]
    meta: NotRequired[ModelMeta]
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    max_input_tokens: NotRequired[int]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: Literal[False]
    first_id: str
    last_id: str


@router.get("/v1/models")
@Access.KEY
async def list_models(service: TheService, anthropic_version: AnthropicVersion = None) -> ModelList:
    """Every model that this server has, loaded or not."""
    cards = [await card_of(model, anthropic_version) for model in service.pool.listed()]
    return {
        "object": "list",
        "data": cards,
        "has_more": False,
        "first_id": cards[0]["id"],
        "last_id": cards[-1]["id"],
    }


@router.get("/v1/models/{model:path}")
@Access.KEY
async def retrieve_model(
    model: str, service: TheService, anthropic_version: AnthropicVersion = None
) -> ModelCard:
    """One model, by its name."""
    return await card_of(service.pool.named(model), anthropic_version)


async def card_of(model: ServedModel, anthropic_version: str | None) -> ModelCard:
    card: ModelCard = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "corral",
        "status": _STATUSES[model.instance.state.phase],
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
    }
    if not anthropic_version:
        with suppress(CorralError):  # It is still on its way, or its file is damaged.
            card["capabilities"] = await model.abilities()
    if model.loaded:
        facts = model.facts
        card["max_input_tokens"] = facts.ctx_size
        card["meta"] = {
            "architecture": facts.architecture,
            "n_params": facts.parameters,
            "size": facts.size,
            "n_embd": facts.dimensions,
            "n_ctx": facts.ctx_size,
            "n_ctx_train": facts.trained_ctx_size,
        }
    return card
