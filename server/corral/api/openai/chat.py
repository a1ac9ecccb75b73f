"""`/v1/chat/completions`."""

from collections import defaultdict
from typing import Any, Literal, NotRequired

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from corral.api.core import MAY_STREAM, Access, JsonRoute, TheService, respond
from corral.api.core.logprobs import Logprobs, token_logprobs
from corral.api.core.requests.chat import ChatBody
from corral.api.core.requests.tools import CustomTool
from corral.api.openai.generation_reply import ChoiceFrame, Reply, ReplyFrame, choice_frame
from corral.chat.parser.reply import Call
from corral.chat.tools.freeform import FreeformText
from corral.errors import InvalidRequest
from corral.service import Update

router = APIRouter(route_class=JsonRoute, tags=["Generate"])


class ChatLogprobs(TypedDict):
    content: Logprobs
    refusal: None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]
    function_call: NotRequired[dict[str, str]]


class ChatChoice(ChoiceFrame):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(ReplyFrame):
    """With `stream`, chunks whose choices have a `delta` for a `message`, then `[DONE]`."""

    choices: list[ChatChoice]


@router.post("/v1/chat/completions", response_model=ChatCompletion, responses=MAY_STREAM)
@Access.KEY
async def create_chat_completion(body: ChatBody, service: TheService) -> Response:
    """Reply to a conversation."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None

    async def begin() -> Reply:
        conversation = await service.context.offload(body.conversation, service.context.warn)
        generation = await service.generate(
            body.request(conversation, logprobs=logprobs, hides_reasoning=body.hides_reasoning)
        )
        choice = _Formatter(body).choice
        if not body.stream:
            return Reply(generation, body, "chatcmpl", "chat.completion", choice)
        role = {"role": "assistant", "content": ""}
        opening = [
            {"index": index, "delta": role, "logprobs": None, "finish_reason": None}
            for index in range(generation.choices)
        ]
        return Reply(generation, body, "chatcmpl", "chat.completion.chunk", choice, opening)

    return await respond(begin, body.stream)


class _Formatter:
    """Formats updates as the choices of a chat completion."""

    def __init__(self, body: ChatBody) -> None:
        self._body = body
        self._custom = {t.custom.name for t in body.given_tools if isinstance(t, CustomTool)}
        self._freeform: defaultdict[str, FreeformText] = defaultdict(FreeformText)

    def choice(self, update: Update) -> dict[str, object]:
        frame, message = choice_frame(update, self._body), self._message(update)
        if update.finish == "calls" and self._body.functions:
            frame["finish_reason"] = "function_call"
        if self._body.stream:
            logprobs = _logprobs(update) if update.scored else None
            return {**frame, "delta": message, "logprobs": logprobs}
        blank = {"role": "assistant", "content": None if update.calls else "", "refusal": None}
        logprobs = _logprobs(update) if self._body.logprobs else None
        return {**frame, "message": blank | message, "logprobs": logprobs}

    def _message(self, update: Update) -> dict[str, object]:
        message: dict[str, object] = {}
        if reasoning := update.reasoning:
            message["reasoning_content"] = reasoning
        if content := update.content:
            message["content"] = content
        if calls := list(map(self._call, update.calls)):
            old = self._body.functions
            message |= {"function_call": calls[0].get("function")} if old else {"tool_calls": calls}
        return message

    def _call(self, call: Call) -> dict[str, object]:
        kind, detail = "function", {"arguments": call.text}
        if call.name in self._custom:
            kind, detail = "custom", {"input": self._freeform[call.id].feed(call.text)}
        place = {"index": call.index} if self._body.stream else {}
        if call.opens:
            return {**place, "id": call.id, "type": kind, kind: {"name": call.name, **detail}}
        return {**place, kind: detail}


def _logprobs(update: Update) -> ChatLogprobs:
    return {"content": token_logprobs(update.scored), "refusal": None}
