"""`/api/tags`, `/api/ps`, `/api/show` and `/api/version`."""

import hashlib
import time
from contextlib import suppress
from datetime import UTC, datetime

from fastapi import APIRouter
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.core import Access, JsonRoute, TheService
from corral.api.ollama.request import ModelBody
from corral.config.sources import LATEST
from corral.errors import CorralError
from corral.protocol.reports import Summary
from corral.protocol.values import Ability
from corral.service import ModelDescription, Service

router = APIRouter(prefix="/api", route_class=JsonRoute, tags=["Ollama"])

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
@Access.KEY
async def list_tags(service: TheService) -> Tags:
    """Every model whose files are here, loaded or not."""
    listed = []
    for model in service.models.listed():
        with suppress(CorralError):  # Its file is still downloading, or is damaged.
            listed.append(_listed(model, await model.summary()))
    return {"models": listed}


@router.get("/ps")
@Access.KEY
async def list_running(service: TheService) -> RunningModels:
    """The models that are in memory."""
    running = []
    for model in service.models.loaded():
        with suppress(CorralError):  # Its file has been deleted or damaged since it was loaded.
            running.append(_running(model, await model.summary()))
    return {"models": running}


@router.post("/show")
@Access.KEY
async def show(body: ShowBody, service: TheService) -> Shown:
    """What a model is and can do, without loading it.

    The context length is the one that it was last served with, or else the most that it may be.
    """
    model = service.models.named(body.model)
    summary, served = await model.summary(), model.current_facts
    facts, trained = served or summary, summary.trained_ctx_size
    ctx_size = served.ctx_size if served else min(model.settings.ctx_size or trained, trained)
    hint = _SUFFIX_HINT if "infill" in facts.abilities else ""
    return {
        "modelfile": f"FROM {_tagged(model.name)}\n",
        "parameters": f"num_ctx {ctx_size}",
        "template": (facts.chat_template or "") + hint,
        "details": _details(summary),
        "model_info": {
            "general.architecture": facts.architecture,
            "general.basename": model.name,
            "general.parameter_count": facts.parameters,
            f"{facts.architecture}.context_length": ctx_size,
            f"{facts.architecture}.embedding_length": facts.dimensions,
        },
        "capabilities": await _capabilities(service, model, facts),
        "modified_at": datetime.fromtimestamp(model.created, UTC),
    }


@router.get("/version")
@Access.KEY
async def api_version() -> Version:
    """The release of Ollama that this server answers as."""
    return {"version": API_VERSION}


def _listed(model: ModelDescription, summary: Summary) -> Listed:
    name = _tagged(model.name)
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(model.created, UTC),
        "size": summary.size,
        # Clients use it only to tell models apart, which is not worth reading the weights for.
        "digest": hashlib.sha256(f"{name} {summary.size}".encode()).hexdigest(),
        "details": _details(summary),
    }


def _running(model: ModelDescription, summary: Summary) -> Running:
    facts = model.facts
    expiry = model.expires_at or min(time.time() + model.keep_alive, _NEVER.timestamp())
    return {
        **_listed(model, summary),
        "expires_at": datetime.fromtimestamp(expiry, UTC),
        "size_vram": 0 if facts.devices == ["CPU"] else facts.size,
        "context_length": facts.ctx_size,
    }


def _details(summary: Summary) -> ModelDetails:
    return {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": summary.parameter_size,
        "quantization_level": summary.weight_type,
    }


async def _capabilities(service: Service, model: ModelDescription, known: Summary) -> list[str]:
    capabilities = [name for ability, name in _CAPABILITIES.items() if ability in known.abilities]
    if "chat" not in known.abilities or not known.chat_template:
        return capabilities
    template = await service.models.template_capabilities(model, known)
    return [*capabilities, "thinking"] if template.reasoning.in_template else capabilities


def _tagged(name: str) -> str:
    """Front ends add the tag to a name before they look for it in the list of models."""
    return name if ":" in name else name + LATEST
