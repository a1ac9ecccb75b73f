"""What the server is doing, and on what: `/health`, `/status`, `/slots` and `/v1/devices`."""

import asyncio
import time
from typing import Literal

import msgspec
from fastapi import APIRouter
from typing_extensions import TypedDict

from corral.api.core import Access, TheService
from corral.protocol.values import JobKind
from corral.service import ModelDescription, Service
from corral.service.status.activity import Work, WorkState

router = APIRouter(tags=["Inspect"])


class Health(TypedDict):
    status: Literal["ok"]


class RequestStatus(TypedDict):
    request_id: int
    """A number that its choices share. It is 0 for work that no request waits for."""
    type: JobKind | None
    """It is null while the state is `waiting_for_model`."""
    state: WorkState
    elapsed_ms: float
    """The time since the request arrived."""
    prompt_length: int
    """It is 0 until the model has tokenized the prompt."""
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
    silent_seconds: float
    """How long a worker has not answered. Above 0, the figures are from before that."""
    n_ctx: int
    n_parallel: int
    active_slots: int
    queued_requests: int
    preemptions: int
    kv: KvMemory
    totals: Totals
    requests: list[RequestStatus]


class ServerStatus(TypedDict):
    time: float
    """When the workers were asked, in seconds since the epoch."""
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
    """What `/slots` says, for every model that is loaded or that a request waits for."""
    asked_at, active = time.time(), service.models.active()
    models = await asyncio.gather(*(_slots(service, model) for model in active))
    return {"time": asked_at, "models": models}


@router.get("/slots")
@Access.KEY
async def slots(service: TheService, model: str | None = None) -> Slots:
    """A model's running and queued work, the first model's by default. It shows no text."""
    return await _slots(service, service.models.named(model))


async def _slots(service: Service, chosen: ModelDescription) -> Slots:
    activity = await service.models.activity(chosen)
    status, facts = activity.report, chosen.facts if chosen.loaded else None
    return {
        "model": chosen.name,
        "silent_seconds": activity.silent_seconds,
        "n_ctx": facts.ctx_size if facts else 0,
        "n_parallel": facts.parallel if facts else 0,
        "active_slots": activity.running,
        "queued_requests": activity.waiting,
        "preemptions": status.preemptions,
        "kv": {
            "size": facts.kv_size if facts else 0,
            "live": status.live_cells,
            "shared": status.shared_cells,
            "cached": status.cached_cells,
        },
        "totals": msgspec.to_builtins(status.totals),
        "requests": list(map(_request_status, activity.work)),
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
            "models": [model.name for model in loaded if model.is_on(device)],
        }
        for device in await service.models.devices()
    ]
    return {"object": "list", "data": cards}


def _request_status(work: Work) -> RequestStatus:
    request, progress = work.request, work.progress
    generated = progress.completion_tokens if progress else 0
    prompt_ms, generation_ms = (progress.prompt_ms, progress.generation_ms) if progress else (0, 0)
    return {
        "request_id": request.number if request else 0,
        "type": work.kind,
        "state": work.state,
        "elapsed_ms": request.milliseconds if request else prompt_ms + generation_ms,
        "prompt_length": progress.prompt_tokens if progress else 0,
        "tokens_generated": generated,
        "prompt_ms": prompt_ms,
        "generation_ms": generation_ms,
        "tokens_per_second": 1e3 * (generated - 1) / generation_ms if generated > 1 else 0.0,
    }
