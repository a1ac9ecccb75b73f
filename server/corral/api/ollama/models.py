"""`/api/tags`, `/api/ps`, `/api/show` and `/api/version`."""

import hashlib
from datetime import UTC, datetime

from fastapi import APIRouter
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.http import JsonRoute, TheService
from corral.api.ollama.names import served_name, tagged_name
from corral.api.ollama.request import ModelBody
from corral.pool.models import Model
from corral.protocol import Ability, Facts
from corral.service.service import Service

router = APIRouter(route_class=JsonRoute)

API_VERSION = "0.14.2"
"""Clients decide what they may ask for by this, so it is a release of Ollama, not of corral."""

_NEVER = datetime(2999, 1, 1, tzinfo=UTC)
_CAPABILITIES: dict[Ability, str] = {
    "complete": "completion",
    "chat": "tools",
    "infill": "insert",
    "see": "vision",
    "embed": "embedding",
}
_SUFFIX_HINT = "{# Also takes a .Suffix #}"
"""Autocompleters look for this variable of Ollama's in the template before they send a suffix."""


class ModelDetails(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class Listed(TypedDict):
    name: str
    model: str
    modified_at: datetime
    size: int
    digest: str
    details: ModelDetails


class Running(Listed):
    expires_at: datetime
    size_vram: int
    context_length: int


class Tags(TypedDict):
    models: list[Listed]


class RunningModels(TypedDict):
    models: list[Running]


class ShowBody(ModelBody):
    inert = ModelBody.inert | {"all_manifests", "name", "system", "template", "verbose"}

    model: str = Field(min_length=1, validation_alias=AliasChoices("model", "name"))


class Shown(TypedDict):
    modelfile: str
    parameters: str
    template: str
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]
    modified_at: datetime


class Version(TypedDict):
    version: str


@router.get("/tags")
async def list_tags(service: TheService) -> Tags:
    """Every model that has finished loading."""
    return {"models": [_listed(model) for model in service.pool.models.values() if model.loaded]}


@router.get("/ps")
async def list_running(service: TheService) -> RunningModels:
    """The models that are in memory, which they never leave."""
    return {"models": [_running(model) for model in service.pool.models.values() if model.loaded]}


@router.post("/show")
async def show(body: ShowBody, service: TheService) -> Shown:
    """What a model is and can do. The context length is the one that it is served with."""
    model = service.pool.named(served_name(service.pool, body.model))
    facts = model.facts
    hint = _SUFFIX_HINT if "infill" in facts.abilities else ""
    return {
        "modelfile": f"FROM {tagged_name(model.name)}\n",
        "parameters": f"num_ctx {facts.ctx_size}",
        "template": (facts.chat_template or "") + hint,
        "details": _details(facts),
        "model_info": {
            "general.architecture": facts.architecture,
            "general.basename": model.name,
            "general.parameter_count": facts.parameters,
            f"{facts.architecture}.context_length": facts.ctx_size,
            f"{facts.architecture}.embedding_length": facts.dimensions,
        },
        "capabilities": _capabilities(service, model),
        "modified_at": datetime.fromtimestamp(model.created, UTC),
    }


@router.get("/version")
async def api_version() -> Version:
    """The release of Ollama that this server answers as."""
    return {"version": API_VERSION}


def _listed(model: Model) -> Listed:
    name, facts = tagged_name(model.name), model.facts
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "size": facts.size,
        # Clients use it only to tell models apart, which is not worth reading the weights for.
        "digest": hashlib.sha256(f"{name} {facts.size}".encode()).hexdigest(),
        "details": _details(facts),
    }


def _running(model: Model) -> Running:
    facts = model.facts
    return {
        **_listed(model),
        "expires_at": _NEVER,
        "size_vram": 0 if facts.devices == ["CPU"] else facts.size,
        "context_length": facts.ctx_size,
    }


def _details(facts: Facts) -> ModelDetails:
    millions = facts.parameters / 1e6
    return {
        "parent_model": "",
        "format": "gguf",
        "family": facts.architecture,
        "families": [facts.architecture],
        "parameter_size": f"{millions:.2f}M" if millions < 1000 else f"{millions / 1000:.1f}B",
        "quantization_level": facts.weight_type,
    }


def _capabilities(service: Service, model: Model) -> list[str]:
    abilities = model.facts.abilities
    capabilities = [name for ability, name in _CAPABILITIES.items() if ability in abilities]
    thinks = "chat" in abilities and service.template(model).habits.wire.reasoning
    return [*capabilities, "thinking"] if thinks else capabilities
