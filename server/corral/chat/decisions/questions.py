"""A question, the prompts that ask it, and the answer that their logits give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

from corral.errors import CorralError, InvalidRequest
from corral.protocol import Deciding, Marker, Media, Rendered


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    type: Literal["choice", "score", "noul"]
    instructions: Any
    options: dict[str, Any]
    """Descriptions or None, by key. A score's keys are `0`, `1`...; a noul's `false`, `true`."""

    def labelled(self, labels: Sequence[str]) -> list[str]:
        """A label for each option."""
        if len(self.options) > len(labels):
            param = f"questions.{self.id}.criteria"
            message = f"{param} has {len(self.options)} options; this model takes {len(labels)}."
            raise InvalidRequest(message, param=param)
        return list(labels[: len(self.options)])


class Inquiry(NamedTuple):
    """What is asked, and what must be known of the model to write the prompts."""

    state: Any
    images: Sequence[Media]
    questions: Sequence[Question]
    deciding: Deciding
    markers: Mapping[str, Marker]


class QuestionPrompt(NamedTuple):
    prompt: Rendered
    labels: list[str]
    """The label of each option in its order, or of each step of a scale from no to yes."""
    temperature: float = 1.0


@dataclass(frozen=True, slots=True)
class Answer:
    question: Question
    probabilities: list[float]
    """The probability of each label, in their order."""

    @classmethod
    def of(cls, question: Question, readings: Sequence[Sequence[float]]) -> "Answer":
        """The mean over a question's prompts, each read as logits divided by its temperature."""
        return cls(question, list(map(fmean, zip(*map(_softmax, readings), strict=True))))

    @property
    def likeliest(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def expected(self) -> float:
        return math.fsum(at * p for at, p in enumerate(self.probabilities))

    @property
    def truth(self) -> float:
        return self.expected / (len(self.probabilities) - 1)

    @property
    def confidence(self) -> float:
        """0 for an even spread, and 1 for certainty. In a score, near levels count as close."""
        count, mode = len(self.probabilities), self.likeliest
        if self.question.type == "score":
            doubt = math.fsum(p * abs(at - mode) for at, p in enumerate(self.probabilities))
            most = fmean(abs(at - (count - 1) / 2) for at in range(count))
        else:
            doubt, most = 1 - self.probabilities[mode], 1 - 1 / count
        return max(1 - doubt / most, 0.0) if most else 1.0


def _softmax(logits: Sequence[float]) -> list[float]:
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    if math.isnan(total := math.fsum(weights)):
        raise CorralError("The model gave the labels no finite scores. Its file may be damaged.")
    return [weight / total for weight in weights]
