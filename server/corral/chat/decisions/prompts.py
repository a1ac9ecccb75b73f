"""The prompts for all of a request's questions, whichever kind of model they are for."""

from corral.chat.decisions import instructed, trained
from corral.chat.decisions.questions import Inquiry, QuestionPrompt
from corral.chat.template.chat_template import ChatTemplate
from corral.errors import InvalidRequest

MOST_BYTES = 256 * 2**20
"""The limit on all of the prompts together, each of which repeats the state and the images."""


def question_prompts(
    inquiry: Inquiry, template: ChatTemplate | None, image_bytes: int
) -> list[list[QuestionPrompt]]:
    """The prompts of each question. A decision model brings its own template, and is given none."""
    kept, size = [], 0
    for prompts in instructed.prompts(inquiry, template) if template else trained.prompts(inquiry):
        kept.append(prompts)
        size += sum(len(each.prompt.text) + image_bytes for each in prompts)
        if size > MOST_BYTES:
            raise InvalidRequest(
                f"The state and its images, once for each question, come to over "
                f"{MOST_BYTES >> 20} MiB. Ask fewer questions at a time.",
                param="questions",
            )
    return kept
