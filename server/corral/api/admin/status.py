"""What the server is doing, and on what: `/health`, `/status`, `/slots` and `/v1/devices`."""

import asyncio
from typing import Literal

import msgspec
from fastapi import APIRouter
from typing_extensions import TypedDict

from corral.api.core import Access, TheService
from corral.protocol.reports import Activity
from corral.protocol.values import JobKind
from corral.service import ModelDescription, Service

router = APIRouter(tags=["Inspect"])


class Health(TypedDict):
    status: Literal["ok"]


class RequestStatus(TypedDict):
    request_id: int
    type: JobKind
    state: Literal["queued", "processing_prompt", "generating"]
    prompt_length: int
    tokens_generated: int
    prompt_ms: float
    generation_ms: float
    tokens_per_second: float


class KvMemory(TypedDict):
    """The use of the KV memory, in tokens."""

    size: int
    live: int
    shared: int
    """The live tokens that several requests hold."""
    cached: int


class Totals(TypedDict):
    """What the model has done since it was loaded."""

    generated_tokens: int
    prompt_tokens: int
    cached_tokens: int
    first_tokens: int
    first_token_seconds: float


class Slots(TypedDict):
    model: str
    n_ctx: int
    n_parallel: int
    active_slots: int
    queued_requests: int
    preemptions: int
    kv: KvMemory
    totals: Totals
    requests: list[RequestStatus]


class ServerStatus(TypedDict):
    models: list[Slots]


class DeviceCard(TypedDict):
    object: Literal["device"]
    device_name: str
    backend: str
    type: Literal["cpu", "gpu", "igpu", "accel"]
    max_memory_size: int
    free_memory_size: int
    metadata: dict[str, str]
    models: list[str]


class DeviceList(TypedDict):
    object: Literal["list"]
    data: list[DeviceCard]


@router.get("/health")
@Access.PUBLIC
async def health(service: TheService) -> Health:
    """503 while the first models load, and while all are in a crash loop. It needs no API key."""
    service.models.check_health()
    return {"status": "ok"}


@router.get("/status")
@Access.KEY
async def server_status(service: TheService) -> ServerStatus:
    """What `/slots` says, for every model that is loaded."""
    loaded = service.models.loaded(each_worker_once=True)
    return {"models": await asyncio.gather(*(_slots(service, model) for model in loaded))}


@router.get("/slots")
@Access.KEY
async def slots(service: TheService, model: str | None = None) -> Slots:
    """A model's running and queued work, the first model's by default. It shows no text."""
    return await _slots(service, service.models.named(model))


async def _slots(service: Service, chosen: ModelDescription) -> Slots:
    status = await service.models.status(chosen)
    facts = chosen.facts if chosen.loaded else None
    queued = sum(activity.state == "queued" for activity in status.activities)
    return {
        "model": chosen.name,
        "n_ctx": facts.ctx_size if facts else 0,
        "n_parallel": facts.parallel if facts else 0,
        "active_slots": len(status.activities) - queued,
        "queued_requests": queued,
        "preemptions": status.preemptions,
        "kv": {
            "size": facts.kv_size if facts else 0,
            "live": status.live_cells,
            "shared": status.shared_cells,
            "cached": status.cached_cells,
        },
        "totals": msgspec.to_builtins(status.totals),
        "requests": list(map(_request_status, status.activities)),
    }


@router.get("/v1/devices")
@Access.KEY
async def list_devices(service: TheService) -> DeviceList:
    """The devices that llama.cpp can use here, with their memory in bytes and their models."""
    loaded = service.models.loaded()
    cards: list[DeviceCard] = [
        {
            "object": "device",
            "device_name": device.name,
            "backend": device.backend,
            "type": device.kind,
            "max_memory_size": device.total_memory,
            "free_memory_size": device.free_memory,
            "metadata": {"description": device.description},
            "models": [model.name for model in loaded if device.name in model.facts.devices],
        }
        for device in await service.models.devices()
    ]
    return {"object": "list", "data": cards}


def _request_status(activity: Activity) -> RequestStatus:
    decoded = activity.completion_tokens - 1
    return {
        "request_id": activity.job,
        "type": activity.kind,
        "state": activity.state,
        "prompt_length": activity.prompt_tokens,
        "tokens_generated": activity.completion_tokens,
        "prompt_ms": activity.prompt_ms,
        "generation_ms": activity.generation_ms,
        "tokens_per_second": 1e3 * decoded / activity.generation_ms if decoded > 0 else 0.0,
    }
