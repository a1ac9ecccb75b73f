"""A model's entry in `/v1/models` and `/models`. It has Anthropic's fields beside OpenAI's."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NotRequired, TypeAlias

from typing_extensions import TypedDict

from corral.errors import CorralError
from corral.protocol.values import Ability
from corral.service import ModelDescription
from corral.service.models import Phase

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


async def card_of(model: ModelDescription, anthropic_version: str | None) -> ModelCard:
    card: ModelCard = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "corral",
        "status": _STATUSES[model.state.phase],
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.created, UTC),
        "lifecycle": "active",
    }
    if not anthropic_version:
        with suppress(CorralError):  # Its file is still downloading, or is damaged.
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
