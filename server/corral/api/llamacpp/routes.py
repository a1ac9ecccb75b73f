"""Every route that llama-server has of its own, and its other names for OpenAI's."""

from fastapi import APIRouter

from corral.api.admin import status
from corral.api.core.replies import JsonRoute
from corral.api.llamacpp import adapters, completion, embedding, info, props, states, template
from corral.api.openai import chat
from corral.api.openai.responses import routes as responses

router = APIRouter(route_class=JsonRoute)

for module in (completion, embedding, template, props, info, adapters, states):
    router.include_router(module.router)

router.post("/chat/completions", include_in_schema=False)(chat.create_chat_completion)
router.post("/responses", include_in_schema=False)(responses.create_response)
router.post("/responses/input_tokens", include_in_schema=False)(responses.count_input_tokens)
router.get("/v1/health", include_in_schema=False)(status.health)
