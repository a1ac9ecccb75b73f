"""Holding a request to its `num_ctx`.

Ollama stays within it by dropping tokens, unless a request forbids that. Front ends send small
values unasked, so corral keeps those tokens, and holds to `num_ctx` the requests that forbid it.
"""

from corral.api.ollama.request import ReplyBody
from corral.chat.conversation import Conversation
from corral.errors import InvalidRequest
from corral.protocol.values import Infill
from corral.service import GenerationRequest, Service

_INFILL_MARKERS = 3


async def hold_to_context(service: Service, body: ReplyBody, request: GenerationRequest) -> None:
    size = body.options.num_ctx
    if size <= 0 or (body.truncate and body.shifts):
        return
    length = await _prompt_length(service, request)
    room = size - length
    if room <= 0 and not body.truncate:
        raise InvalidRequest(
            f"The prompt is too long: it has {length} tokens, and num_ctx is {size}.",
            param="options.num_ctx",
            code="context_length_exceeded",
        )
    if room > 0 and not body.shifts:
        request.room = room


async def _prompt_length(service: Service, request: GenerationRequest) -> int:
    """An infill's length may be a token off, since the worker tokenizes its two texts apart."""
    model, prompt = request.model, request.prompt
    if isinstance(prompt, Conversation):
        return len(await service.prompt_tokens(model, prompt))
    if isinstance(prompt, Infill):
        text = prompt.prefix + prompt.suffix
        tokenized = await service.tokenize(model, text, add_special=True, parse_special=False)
        return len(tokenized.tokens) + _INFILL_MARKERS
    (raw,) = prompt
    assert isinstance(raw, str)
    return len((await service.tokenize(model, raw, add_special=True)).tokens)
