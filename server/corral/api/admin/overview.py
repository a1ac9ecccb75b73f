"""`/models/overview` and `/models/preview`: how large models are, and whether they fit."""

import asyncio
from contextlib import suppress
from typing import Literal, NotRequired

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.core import Access, Body, Json, JsonRoute, TheService
from corral.errors import CorralError
from corral.protocol.reports import Device
from corral.service import ModelDescription, Service
from corral.service.models import Fit, Verdict
from corral.service.store import LONGEST_NAME

router = APIRouter(route_class=JsonRoute, tags=["Models"])


class PreviewBody(Body):
    model: str = Field(min_length=1, max_length=LONGEST_NAME, description="As for `/api/pull`.")


class ModelFit(TypedDict):
    """Whether a load would be admitted now. Sizes are in bytes."""

    verdict: Verdict
    least_memory: int
    useful_memory: int
    free_memory: int
    free_gpu_memory: int | None


class Placement(TypedDict):
    """How a loaded model was fitted to the machine."""

    devices: list[str]
    gpu_layers: int
    n_ctx: int
    n_parallel: int
    memory: int


class ModelOverview(TypedDict):
    id: str
    pulled: bool
    size: NotRequired[int]
    weight_type: NotRequired[str]
    n_params: NotRequired[int]
    fit: NotRequired[ModelFit]
    placement: NotRequired[Placement]


class Overview(TypedDict):
    object: Literal["list"]
    data: list[ModelOverview]
    store_refusal: str | None
    """Why not even the admin may pull and delete here."""


class RepositoryPreview(TypedDict):
    name: str
    files: list[str]
    download_size: int | None
    imported: bool
    fit: ModelFit | None


@router.get("/models/overview", response_model=Overview)
@Access.KEY
async def overview(service: TheService) -> Response:
    """Each model's size, and whether it would fit now or, if it is loaded, how it was fitted."""
    devices = None
    with suppress(CorralError):  # A GPU's driver may fail, and models can still be managed then.
        devices = await service.models.devices()
    data = []
    for model in service.models.listed(aliases=False):
        data.append(await _overview_of(service, model, devices))
        await asyncio.sleep(0)  # Each verdict measures memory, and a store may have many models.
    refusal = service.store.refusal
    return Json({"object": "list", "data": data, "store_refusal": refusal and refusal.message})


@router.post("/models/preview")
@Access.ADMIN
async def preview(body: PreviewBody, service: TheService) -> RepositoryPreview:
    """What pulling a Hugging Face repository would download, and whether its weights would fit."""
    name, found, fit = await service.store.preview(body.model, service.models.devices)
    return {
        "name": name,
        "files": found.files,
        "download_size": found.download_bytes,
        "imported": found.is_imported,
        "fit": _fit(fit) if fit else None,
    }


async def _overview_of(
    service: Service, model: ModelDescription, devices: list[Device] | None
) -> ModelOverview:
    entry: ModelOverview = {"id": model.name, "pulled": service.models.is_pulled(model)}
    if model.loaded:
        facts = model.facts
        entry["placement"] = {
            "devices": facts.devices,
            "gpu_layers": facts.gpu_layers,
            "n_ctx": facts.ctx_size,
            "n_parallel": facts.parallel,
            "memory": facts.memory.host + facts.memory.gpus,
        }
    with suppress(CorralError):  # Its file is still downloading, or is damaged.
        summary = await model.summary()
        entry["size"], entry["weight_type"] = summary.size, summary.weight_type
        entry["n_params"] = summary.parameters
        if devices is not None and (fit := model.fit(summary, devices)):
            entry["fit"] = _fit(fit)
    return entry


def _fit(fit: Fit) -> ModelFit:
    return {
        "verdict": fit.verdict,
        "least_memory": fit.least_memory,
        "useful_memory": fit.useful_memory,
        "free_memory": fit.free_memory,
        "free_gpu_memory": fit.free_gpu_memory,
    }
