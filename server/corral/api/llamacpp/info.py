"""`/models/info`."""

import asyncio
from pathlib import Path
from typing import Any, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.http import Json, TheService
from corral.footprint import estimate
from corral.gguf_header import read_header

router = APIRouter(tags=["llama-server"])


class MemoryEstimate(TypedDict):
    """In bytes, without projector or adapters. `total` is known once the sizes are."""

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
async def model_info(service: TheService, model: str | None = None) -> Response:
    """A GGUF header, less its vocabulary, and a memory estimate, even while the model loads."""
    chosen = service.pool.choose(model)
    if not (spec := chosen.instance.spec):
        raise chosen.instance.still_loading()
    header = await asyncio.to_thread(read_header, Path(spec.path))
    footprint = estimate(header, spec.cache_type_k, spec.cache_type_v)
    memory: MemoryEstimate = {
        "weights": footprint.weights,
        "experts": sum(layer.experts for layer in footprint.layers),
        "per_token": footprint.per_cell,
        "per_slot": footprint.per_slot,
    }
    sizes = chosen.facts if chosen.loaded else spec
    if sizes.kv_size is not None and sizes.parallel is not None:
        memory["total"] = footprint.total(sizes.kv_size, sizes.parallel)
    reply: ModelInfo = {
        "model": chosen.name,
        "loaded": chosen.loaded,
        "metadata": header.metadata,
        "n_tensors": len(header.tensors),
        "memory": memory,
    }
    return Json(reply)
