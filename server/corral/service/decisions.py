"""Running all of a request's questions as one job, whose prompts share the state."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec

from corral.chat.decisions.questions import Answer, Question, QuestionPrompt
from corral.config.overflow import OverflowOptions
from corral.config.sampling import SamplingOptions
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.protocol import Media
from corral.service.accounts.meter import Usage
from corral.service.generation import Generation
from corral.service.generation_request import GenerationRequest
from corral.service.memory import BODY_COPIES

_NO_SLIDING = OverflowOptions(ctx_shift=False, kv_window=0)
"""The context must not slide, or an answer about part of the state would pass for the whole."""


class DecisionRequest(NamedTuple):
    model: str | None
    state: Any
    images: list[Media]
    questions: list[Question]
    cache_salt: str

    def size_of_prompts(self) -> int:
        """Each question's prompt holds all of the state, and its job all of the pictures."""
        state = msgspec.json.encode(self.state)
        text = BODY_COPIES * len(state) * (1 if state.isascii() else 2)
        return len(self.questions) * (text + 2 * sum(len(image.data) for image in self.images))


class Decision(NamedTuple):
    model: str
    calibrated: bool
    """Whether the model was trained to decide."""
    answers: list[Answer]
    usage: Usage


async def decide(
    model: ServedModel,
    request: DecisionRequest,
    by_question: list[list[QuestionPrompt]],
    generate: Callable[[GenerationRequest], Awaitable[Generation]],
) -> Decision:
    """Runs the prompts, and reads each answer from the logits of its labels."""
    deciding, prompts = model.facts.deciding, [prompt for each in by_question for prompt in each]
    labels = list(dict.fromkeys(label for prompt in prompts for label in prompt.labels))
    scoring = GenerationRequest(
        model=model.name,
        prompt=[each.prompt for each in prompts],
        sampling=SamplingOptions(speculative=False),
        max_tokens=0,
        labels=[deciding.labels[label] for label in labels],
        cache_scope=request.cache_salt,
        overflow=_NO_SLIDING,
    )
    try:
        generation = await generate(scoring)
    except InvalidRequest as error:
        error.param = "state" if error.param == "messages" else error.param
        raise
    updates = iter(await generation.fold())

    def next_logits(prompt: QuestionPrompt) -> list[float]:
        logits = dict(zip(labels, next(updates).logits, strict=True))
        return [logits[label] / prompt.temperature for label in prompt.labels]

    answers = [
        Answer.of(question, list(map(next_logits, each)))
        for question, each in zip(request.questions, by_question, strict=True)
    ]
    return Decision(model.name, deciding.kind is not None, answers, generation.usage)
