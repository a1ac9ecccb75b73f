"""`/v1/chat/completions`."""

from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import Field
from typing_extensions import TypedDict

from corral.api.http import Body, EventStream, Json, JsonRoute, TheService, Unsupported
from corral.api.openai.generation import (
    ChoiceFrame,
    GenerationBody,
    Reply,
    ReplyFrame,
    TopLogprobs,
    choice_frame,
    token_text,
)
from corral.chat.conversation import Conversation, Message, Role
from corral.errors import InvalidRequest
from corral.protocol import Delta

router = APIRouter(route_class=JsonRoute, tags=["Generate"])


class TextPart(Body):
    inert = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class ChatMessage(Body):
    unsupported: ClassVar[Unsupported] = {"tool_calls": ([],), "function_call": (), "audio": ()}
    inert = frozenset({"annotations", "refusal"})

    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None

    def message(self, index: int) -> Message:
        if self.content is None and self.role != "assistant":
            param = f"messages[{index}].content"
            raise InvalidRequest(f"{param}: Field required.", param=param)
        parts = self.content or ""
        text = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return Message(self.role, text, self.name)


class ChatBody(GenerationBody):
    unsupported = {
        **GenerationBody.unsupported,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "web_search_options": (),
        "store": (False,),
        "chat_template": (),
    }
    inert = GenerationBody.inert | {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    }

    messages: list[ChatMessage] = Field(
        min_length=1, max_length=16_384, description="A last message by the assistant is continued."
    )
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_generation_prompt: bool = True
    continue_final_message: bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field({}, description="More variables for the template.")

    def conversation(self) -> Conversation:
        continues = self.continue_final_message
        if continues is None:
            continues = self.add_generation_prompt and self.messages[-1].role == "assistant"
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return Conversation(
            messages=[each.message(index) for index, each in enumerate(self.messages)],
            continue_last=continues,
            add_generation_prompt=self.add_generation_prompt,
            variables=thinking | self.chat_template_kwargs,
        )


class Alternative(TypedDict):
    token: str
    bytes: list[int]
    logprob: float | None


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(ChoiceFrame):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(ReplyFrame):
    """With `stream`, chunks whose choices have a `delta` for a `message`, then `[DONE]`."""

    choices: list[ChatChoice]


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses={200: {"content": {EventStream.media_type: {}}}},
)
async def create_chat_completion(body: ChatBody, service: TheService) -> Response:
    """Reply to a conversation."""
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", param="top_logprobs")
    logprobs = body.top_logprobs if body.logprobs else None
    generation = await service.generate(body.request(body.conversation(), logprobs=logprobs))

    def whole(delta: Delta) -> ChatChoice:
        return {
            **choice_frame(delta, body),
            "message": {"role": "assistant", "content": delta.text, "refusal": None},
            "logprobs": _logprobs(delta) if body.logprobs else None,
        }

    def part(delta: Delta) -> dict[str, object]:
        return {
            **choice_frame(delta, body),
            "delta": {"content": delta.text} if delta.text else {},
            "logprobs": _logprobs(delta) if delta.scored else None,
        }

    if not body.stream:
        return Json(await Reply(generation, body, "chatcmpl", "chat.completion").whole(whole))
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    opening = [{"index": index, **role} for index in range(generation.choices)]
    reply = Reply(generation, body, "chatcmpl", "chat.completion.chunk")
    return EventStream(reply.stream(part, opening))


def _logprobs(delta: Delta) -> ChatLogprobs:
    def described(piece: bytes, logprob: float | None) -> Alternative:
        return {"token": token_text(piece), "bytes": list(piece), "logprob": logprob}

    content: list[TokenLogprob] = [
        {
            **described(token.piece, token.logprob),
            "top_logprobs": [described(other.piece, other.logprob) for other in token.alternatives],
        }
        for token in delta.scored
    ]
    return {"content": content, "refusal": None}
