"""`/v1/models`. Anthropic's clients use the same paths, so replies have their fields too."""

from typing import Annotated, Literal

from fastapi import APIRouter, Header
from typing_extensions import TypedDict

from corral.api.core import Access, TheService
from corral.api.core.model_card import ModelCard, card_of

router = APIRouter(tags=["Inspect"])

AnthropicVersion = Annotated[
    str | None,
    Header(description="Leaves out `capabilities`, which Anthropic's clients read as an object."),
]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: Literal[False]
    first_id: str | None
    last_id: str | None


@router.get("/v1/models")
@Access.KEY
async def list_models(service: TheService, anthropic_version: AnthropicVersion = None) -> ModelList:
    """Every model that the API key may use, loaded or not."""
    cards = [await card_of(model, anthropic_version) for model in service.models.listed()]
    return {
        "object": "list",
        "data": cards,
        "has_more": False,
        "first_id": cards[0]["id"] if cards else None,
        "last_id": cards[-1]["id"] if cards else None,
    }


@router.get("/v1/models/{model:path}")
@Access.KEY
async def retrieve_model(
    model: str, service: TheService, anthropic_version: AnthropicVersion = None
) -> ModelCard:
    """One model, by its name."""
    return await card_of(service.models.named(model), anthropic_version)
