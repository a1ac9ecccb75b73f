"""`/models/info`."""

from typing import Any, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core import Access, Json, TheService
from corral.modelinfo.footprint import estimate

router = APIRouter(tags=["llama-server"])


class MemoryEstimate(TypedDict):
    """An estimate in bytes, less projector and adapters. `total` needs `kv_size` and `parallel`."""

    weights: int
    experts: int
    per_token: int
    per_slot: int
    total: NotRequired[int]


class ModelInfo(TypedDict):
    model: str
    loaded: bool
    metadata: dict[str, Any]
    n_tensors: int
    memory: MemoryEstimate


@router.get("/models/info", response_model=ModelInfo)
@Access.KEY
async def model_info(service: TheService, model: str | None = None) -> Response:
    """A GGUF header, less its vocabulary, and a memory estimate, without loading the model."""
    chosen = service.models.named(model)
    settings = chosen.settings
    header = await chosen.header()
    footprint = estimate(header, settings.cache_type_k, settings.cache_type_v)
    memory: MemoryEstimate = {
        "weights": footprint.weights,
        "experts": sum(layer.experts for layer in footprint.layers),
        "per_token": footprint.per_cell,
        "per_slot": footprint.per_slot,
    }
    if chosen.loaded:
        memory["total"] = chosen.facts.memory.host + chosen.facts.memory.gpus
    elif settings.kv_size is not None and settings.parallel is not None:
        memory["total"] = footprint.total(settings.kv_size, settings.parallel)
    reply: ModelInfo = {
        "model": chosen.name,
        "loaded": chosen.loaded,
        "metadata": header.metadata,
        "n_tensors": len(header.tensors),
        "memory": memory,
    }
    return Json(reply)
