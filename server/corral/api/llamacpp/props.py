"""`/props`."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core import Access, Json, TheService
from corral.api.llamacpp.completion_request import ContinuationBody
from corral.protocol.values import Ability
from corral.service import ModelDescription, Service

_BUILD = f"corral-{version('corral')}"

router = APIRouter(tags=["llama-server"])


class DefaultSettings(TypedDict):
    n_ctx: int
    params: dict[str, Any]


class Modalities(TypedDict):
    vision: bool
    audio: bool


class CpuKernels(TypedDict):
    instruction_set: str
    names: list[str]


class Props(TypedDict):
    model_alias: str
    capabilities: list[Ability]
    architecture: str
    weight_type: str
    n_params: int
    size: int
    devices: list[str]
    cpu_kernels: CpuKernels | None
    batch_invariant: bool
    modalities: Modalities
    voices: list[str]
    total_slots: int
    default_generation_settings: DefaultSettings
    chat_template: str
    chat_template_caps: dict[str, bool]
    bos_token: str
    eos_token: str
    build_info: str
    is_sleeping: bool


@router.get("/props", response_model=Props)
@Access.KEY
async def props(service: TheService, model: str | None = None) -> Response:
    """What a model is and how it is served, the first model's by default."""
    chosen = await service.models.choose(model)
    facts = chosen.facts
    reply: Props = {
        "model_alias": chosen.name,
        "capabilities": facts.abilities,
        "architecture": facts.architecture,
        "weight_type": facts.weight_type,
        "n_params": facts.parameters,
        "size": facts.size,
        "devices": facts.devices,
        "cpu_kernels": msgspec.to_builtins(facts.kernels),
        "batch_invariant": facts.batch_invariant,
        "modalities": {"vision": "see" in facts.abilities, "audio": "hear" in facts.abilities},
        "voices": facts.voices,
        "total_slots": facts.parallel,
        "default_generation_settings": {
            "n_ctx": facts.ctx_size,
            "params": ContinuationBody.model_validate({}).settings(chosen),
        },
        "chat_template": facts.chat_template or "",
        "chat_template_caps": await _template_caps(service, chosen),
        "bos_token": facts.bos_token,
        "eos_token": facts.eos_token,
        "build_info": _BUILD,
        "is_sleeping": False,
    }
    return Json(reply)


async def _template_caps(service: Service, model: ModelDescription) -> dict[str, bool]:
    """What the template does by itself. corral makes up for whatever it lacks."""
    if "chat" not in model.facts.abilities:
        return {}
    capabilities = await service.models.template_capabilities(model, model.facts)
    return {
        "supports_system_role": capabilities.knows_system,
        "supports_tools": capabilities.listing is not None,
        "supports_tool_calls": capabilities.writes_calls,
        "supports_parallel_tool_calls": capabilities.writes_several_calls,
        "supports_reasoning": capabilities.reasoning.in_template,
    }
