"""What cache-aware routers ask of a server, in the shapes of vLLM and SGLang.

vllm-router sends each request to the `/render` route beside its own, and matches the tokens against
those that it has sent to each server. sglang-router matches text, and asks only for a model's name.
"""

from fastapi import APIRouter, Response
from pydantic import RootModel
from typing_extensions import TypedDict

from corral.api.core import Access, Json, JsonRoute, TheService
from corral.api.core.requests.chat import ChatBody
from corral.api.openai.completions import CompletionBody
from corral.api.openai.responses.request import ResponseBody
from corral.api.openai.responses.routes import TheHistory, conversation_of
from corral.errors import InvalidRequest
from corral.protocol.values import Infill

router = APIRouter(route_class=JsonRoute, tags=["Routers"])


class RenderedPrompt(TypedDict):
    token_ids: list[int]


class RenderedPrompts(RootModel[list[RenderedPrompt]]):
    """The tokens of each prompt, in the order of the request."""


class ServerInfo(TypedDict):
    served_model_name: str


@router.post("/v1/chat/completions/render", response_model=RenderedPrompt)
@Access.KEY
async def render_chat(body: ChatBody, service: TheService) -> Response:
    """The tokens of a chat request's prompt. Nothing is generated."""
    return Json(RenderedPrompt(token_ids=await body.prompt_tokens(service)))


@router.post("/v1/responses/render", response_model=RenderedPrompt)
@Access.KEY
async def render_response(body: ResponseBody, service: TheService, history: TheHistory) -> Response:
    """The tokens of a Responses request's prompt. Nothing is generated or stored."""
    conversation, _ = await conversation_of(body, history)
    return Json(RenderedPrompt(token_ids=await service.prompt_tokens(body.model, conversation)))


@router.post("/v1/completions/render", response_model=RenderedPrompts)
@Access.KEY
async def render_completion(body: CompletionBody, service: TheService) -> Response:
    """The tokens of each of a completion request's prompts. Nothing is generated."""
    prompts = body.prompts()
    if isinstance(prompts, Infill):
        message = "A prompt with a suffix cannot be rendered. Leave suffix out."
        raise InvalidRequest(message, param="suffix", code="unsupported_parameter")
    rendered, earlier = [], 0
    for prompt in prompts:
        if isinstance(prompt, str):
            tokenized = await service.tokenize(
                body.model, prompt, add_special=True, earlier=earlier
            )
            prompt = tokenized.tokens
            earlier += len(prompt)
        rendered.append(RenderedPrompt(token_ids=prompt))
    return Json(rendered)


@router.get("/server_info")
@Access.KEY
async def server_info(service: TheService) -> ServerInfo:
    """The name of the first model, which sglang-router lists as its own."""
    return {"served_model_name": service.models.named(None).name}
