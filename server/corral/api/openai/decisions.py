"""`/v1/systemone`: typed questions, in the shape of TypeSafe's API and llama-server's."""

from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from corral.api.core import Access, Body, Json, JsonRoute, TheService, Unsupported
from corral.api.core.requests.media import media_from
from corral.chat.decisions.questions import Answer, Question
from corral.service import DecisionRequest

MOST_QUESTIONS = 256

Content: TypeAlias = str | dict[str, Any] | list[Any]

router = APIRouter(route_class=JsonRoute, tags=["Decide"])


class ChoiceQuestion(Body):
    type: Literal["choice"]
    instructions: Content
    criteria: dict[str, Content | None] = Field(
        min_length=1, description="Each option, with its description or null."
    )

    def options(self) -> dict[str, Any]:
        return self.criteria


class ScoreQuestion(Body):
    type: Literal["score"]
    instructions: Content
    criteria: list[Content] = Field(min_length=2, max_length=10, description="Lowest level first.")

    def options(self) -> dict[str, Any]:
        return {str(level): means for level, means in enumerate(self.criteria)}


class NoulQuestion(Body):
    type: Literal["noul"]
    instructions: Content
    criteria: dict[Literal["false", "true"], Content | None] = {}

    def options(self) -> dict[str, Any]:
        return {"false": self.criteria.get("false"), "true": self.criteria.get("true")}


class DecisionBody(Body):
    unsupported: ClassVar[Unsupported] = {"stream": (False,), "videos": ([],)}

    model: str | None = None
    state: Content
    images: list[str] = Field([], max_length=64, validation_alias=AliasChoices("images", "files"))
    questions: dict[
        Annotated[str, Field(max_length=256)],
        Annotated[ChoiceQuestion | ScoreQuestion | NoulQuestion, Field(discriminator="type")],
    ] = Field(min_length=1, max_length=MOST_QUESTIONS)
    cache_salt: str = Field("", max_length=1024, description="Only equal salts share a cache.")

    def request(self) -> DecisionRequest:
        given = {f"images[{at}]": url for at, url in enumerate(self.images)}
        state = _without_images(self.state, given)
        return DecisionRequest(
            model=self.model,
            state=state,
            images=[media_from("image", url, param) for param, url in given.items()],
            questions=[
                Question(name, each.type, each.instructions, each.options())
                for name, each in self.questions.items()
            ],
            cache_salt=self.cache_salt,
        )


def _without_images(state: Any, images: dict[str, str], path: str = "state") -> Any:
    """Moves the `image_url` parts of a state that is made of chat messages into `images`."""
    if isinstance(state, dict) and isinstance(state.get("messages"), list):
        return state | {"messages": _without_images(state["messages"], images, "state.messages")}
    if not isinstance(state, list):
        return state
    messages = []
    for at, message in enumerate(state):
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            kept = []
            for index, part in enumerate(message["content"]):
                match part:
                    case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                        images[f"{path}[{at}].content[{index}]"] = url
                    case _:
                        kept.append(part)
            message = message | {"content": kept}
        messages.append(message)
    return messages


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    probabilities: dict[str, float]
    confidence: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float
    legend: dict[str, Any]
    probabilities: dict[str, float]
    confidence: float


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float


class DecisionUsage(TypedDict):
    input_tokens: int
    cached_tokens: int
    output_tokens: int


class DecisionReply(TypedDict):
    model: str
    calibrated: bool
    answers: dict[str, ChoiceAnswer | ScoreAnswer | NoulAnswer]
    usage: DecisionUsage


@router.post("/v1/systemone", response_model=DecisionReply)
@Access.KEY
async def systemone(body: DecisionBody, service: TheService) -> Response:
    """Answers with probabilities, read from the model's logits. Nothing is generated."""
    decision = await service.decide(await service.context.offload(body.request))
    reply: DecisionReply = {
        "model": decision.model,
        "calibrated": decision.calibrated,
        "answers": {answer.question.id: _formatted(answer) for answer in decision.answers},
        "usage": {
            "input_tokens": decision.usage.prompt_tokens,
            "cached_tokens": decision.usage.cached_tokens,
            "output_tokens": decision.usage.completion_tokens,
        },
    }
    return Json(reply)


def _formatted(answer: Answer) -> ChoiceAnswer | ScoreAnswer | NoulAnswer:
    question = answer.question
    if question.type == "noul":
        return {"type": "noul", "noul": answer.truth}
    probabilities = dict(zip(question.options, answer.probabilities, strict=True))
    if question.type == "choice":
        return {
            "type": "choice",
            "choice": list(question.options)[answer.likeliest],
            "probabilities": probabilities,
            "confidence": answer.confidence,
        }
    return {
        "type": "score",
        "score": answer.expected,
        "legend": question.options,
        "probabilities": probabilities,
        "confidence": answer.confidence,
    }
