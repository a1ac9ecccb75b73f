"""Running all of a request's questions as one job, whose prompts share the state."""

from dataclasses import dataclass
from typing import Any

import msgspec

from corral.chat.decisions.questions import Answer, Inquiry, Question, QuestionPrompt
from corral.config.overflow import OverflowOptions
from corral.config.sampling import SamplingOptions
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.protocol import Ability, Media
from corral.service.context import COPIES, VISIT
from corral.service.downloads import Downloads
from corral.service.generation import GenerationRequest, Usage
from corral.service.media import requester
from corral.service.service import Service
from corral.service.threads import aside_if_large

_NO_SLIDING = OverflowOptions(ctx_shift=False, kv_window=0)
"""An answer about a part of the state would pass for one about all of it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DecisionRequest:
    model: str | None
    state: Any
    images: list[Media]
    questions: list[Question]
    cache_salt: str


@dataclass(frozen=True, slots=True)
class Decision:
    model: str
    calibrated: bool
    """Whether the model was trained to decide."""
    answers: list[Answer]
    usage: Usage


async def decide(service: Service, request: DecisionRequest) -> Decision:
    senses: list[Ability] = ["see"] if request.images else []
    model = await service.pool.choose(request.model, "decide", *senses)
    with service.dispatcher.place(model):
        return await _decide(service, model, request)


async def _decide(service: Service, model: ServedModel, request: DecisionRequest) -> Decision:
    deciding, downloads = model.facts.deciding, Downloads(service.pool.settings.media_hosts)
    for image in request.images:
        await downloads.fill(image)
    await VISIT.get().memory.reserve("prompts", await aside_if_large(_size_of_prompts, request))
    inquiry = Inquiry(
        request.state, request.images, request.questions, deciding, model.facts.markers
    )
    by_question = await _askings(service, model, inquiry)
    askings = [asking for each in by_question for asking in each]
    labels = list(dict.fromkeys(label for asking in askings for label in asking.labels))
    scoring = GenerationRequest(
        model=model.name,
        prompt=[asking.prompt for asking in askings],
        sampling=SamplingOptions(speculative=False),
        max_tokens=0,
        labels=[deciding.labels[label] for label in labels],
        cache_salt=request.cache_salt,
        overflow=_NO_SLIDING,
    )
    try:
        generation = await service.generate(scoring)
    except InvalidRequest as error:
        error.param = "state" if error.param == "messages" else error.param
        raise
    updates = iter(await generation.fold())

    def reading(asking: QuestionPrompt) -> list[float]:
        logits = dict(zip(labels, next(updates).logits, strict=True))
        return [logits[label] / asking.temperature for label in asking.labels]

    answers = [
        Answer.of(question, list(map(reading, each)))
        for question, each in zip(request.questions, by_question, strict=True)
    ]
    return Decision(model.name, deciding.kind is not None, answers, generation.usage())


def _size_of_prompts(request: DecisionRequest) -> int:
    """Each question's prompt holds all of the state, and its job all of the pictures."""
    state = msgspec.json.encode(request.state)
    text = COPIES * len(state) * (1 if state.isascii() else 2)
    return len(request.questions) * (text + 2 * sum(len(image.data) for image in request.images))


async def _askings(
    service: Service, model: ServedModel, inquiry: Inquiry
) -> list[list[QuestionPrompt]]:
    renderer = service.renderers if inquiry.deciding.kind else service.template(model)
    return await renderer.question_prompts(inquiry, requester())
