"""Prompts that ask a decision model, through its `systemone` template and as it was trained."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from corral.chat.decisions.questions import Inquiry, Question, QuestionPrompt
from corral.chat.template.escaping import Escaper
from corral.chat.template.sandbox import compile_template
from corral.errors import InvalidRequest
from corral.protocol import Media, Rendered
from corral.text.markers import MEDIA_PLACE, Markers, media_place


@dataclass(frozen=True, slots=True)
class _Training:
    true_first: bool = False
    both_orders: bool = False
    """A choice is also asked with its options reversed, which cancels a liking for the first."""
    noul_steps: int = 0
    """A noul is rated on a scale from no to yes, with this many labels."""
    sorted_keys: bool = False
    bands: tuple[tuple[int, str], ...] = ((2, "2"), (5, "3_5"), (10, "6_10"), (255, "11"))
    """Temperatures were fitted to questions of up to so many options, under these names."""


_KINDS = {
    "openjev": _Training(true_first=True),
    "granite-switch": _Training(true_first=True),
    "nimble": _Training(),
    "pplx-decider": _Training(),
    "lev": _Training(
        both_orders=True,
        noul_steps=9,
        sorted_keys=True,
        bands=((8, "small"), (26, "mid"), (255, "large")),
    ),
}

_compiled = lru_cache(maxsize=16)(compile_template)


def prompts(inquiry: Inquiry) -> Iterator[list[QuestionPrompt]]:
    state, images, questions, deciding, markers = inquiry
    if not (training := _KINDS.get(deciding.kind or "")):
        raise InvalidRequest(
            f"Decision models of type {deciding.kind} are not supported. Those of "
            f"{', '.join(_KINDS)} are, and instruct models.",
            param="model",
            code="model_not_supported",
        )
    known, codes = Markers(markers), list(deciding.labels)
    escaper = Escaper(known, known, with_seals=True)

    def text(value: Any) -> Any:
        ordered = json.loads(json.dumps(value, sort_keys=True)) if training.sorted_keys else value
        return escaper.value(ordered)

    def shown(question: Question, *, reverse: bool) -> dict[str, Any]:
        labels = question.labelled(codes)
        pairs = list(question.options.items())[:: -1 if reverse else 1]
        return {
            "id": text(question.id),
            "type": question.type,
            "instructions": text(question.instructions),
            "options": [
                {"key": text(key), "description": text(means), "label": label}
                for label, (key, means) in zip(labels, pairs, strict=True)
            ],
        }

    shared = {
        "state": text(state),
        "images": [media_place(at) for at in range(len(images))],
        "questions": [shown(each, reverse=_orders(each, training)[0]) for each in questions],
    }
    for question in questions:
        labels = question.labelled(codes)
        if question.type == "noul" and training.noul_steps:
            labels = codes[: training.noul_steps]
        yield [
            QuestionPrompt(
                _render(deciding.template, shared | shown(question, reverse=reverse), images),
                labels[:: -1 if reverse else 1],
                _temperature(question, training, deciding.temperatures, has_images=bool(images)),
            )
            for reverse in _orders(question, training)
        ]


def _orders(question: Question, training: _Training) -> tuple[bool, ...]:
    """For each of the question's prompts, whether it shows the options in reverse."""
    if question.type == "choice" and training.both_orders:
        return (False, True)
    return (question.type == "noul" and training.true_first,)


def _temperature(
    question: Question, training: _Training, temperatures: Mapping[str, float], *, has_images: bool
) -> float:
    band = next(name for most, name in training.bands if len(question.options) <= most)
    names = ["image"] * has_images + [f"{question.type}.{band}", question.type]
    return next((temperatures[name] for name in names if name in temperatures), 1.0)


def _render(template: str, variables: dict[str, Any], images: Sequence[Media]) -> Rendered:
    try:
        text = _compiled(template).render(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        message = f"This model's decision template refused the request: {error}"
        raise InvalidRequest(message, param="questions") from error
    if len(set(MEDIA_PLACE.findall(text))) < len(images):
        message = "This model's decision template has no place for the images."
        raise InvalidRequest(message, param="images")
    return Rendered(text, list(images))
