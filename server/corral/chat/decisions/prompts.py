"""The prompts for all of a request's questions, whichever kind of model they are for."""

from collections.abc import Iterator

from corral.chat.decisions import instructed, trained
from corral.chat.decisions.questions import Inquiry, QuestionPrompt
from corral.chat.template.chat_template import ChatTemplate
from corral.errors import InvalidRequest

MOST_BYTES = 256 * 2**20
"""For all of the prompts together, each of which repeats the state and the images."""


def askings(inquiry: Inquiry, template: ChatTemplate | None) -> list[list[QuestionPrompt]]:
    """For each question. A decision model brings its own template, and is given none."""
    return _bounded(instructed.askings(inquiry, template) if template else trained.askings(inquiry))


def _bounded(by_question: Iterator[list[QuestionPrompt]]) -> list[list[QuestionPrompt]]:
    kept, size = [], 0
    for askings in by_question:
        kept.append(askings)
        for prompt in (asking.prompt for asking in askings):
            size += len(prompt.text) + sum(len(image.data) for image in prompt.media)
        if size > MOST_BYTES:
            raise InvalidRequest(
                f"The state and its images, once for each question, come to over "
                f"{MOST_BYTES >> 20} MiB. Ask fewer questions at a time.",
                param="questions",
            )
    return kept
