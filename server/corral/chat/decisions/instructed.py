"""Prompts that ask an instruct model, through its chat template."""

import json
from collections.abc import Iterator
from typing import Any

from corral.chat.conversation import Conversation, Message, ReasoningRequest
from corral.chat.decisions.questions import Inquiry, Question, QuestionPrompt
from corral.chat.template.chat_template import ChatTemplate

_WORDS = {"false": "No", "true": "Yes"}
_OPENING = Message("assistant", "Answer:")
"""It begins the reply, so that the next token is the label and neither a preamble nor reasoning."""


def prompts(inquiry: Inquiry, template: ChatTemplate) -> Iterator[list[QuestionPrompt]]:
    state, images, questions, deciding, _ = inquiry
    codes = [label for label in deciding.labels if label not in _WORDS.values()]
    has_words = all(word in deciding.labels for word in _WORDS.values())
    evidence = _text(state)
    for question in questions:
        if question.type == "noul" and has_words:
            labels, lines = list(_WORDS.values()), _yes_or_no(question)
        else:
            labels = question.labelled(codes)
            lines = _lettered(question, labels)
        # The state comes first, so that all of the prompts begin alike.
        text = "\n".join([evidence, "", f"Question: {_text(question.instructions)}", *lines])
        messages = [Message.of("user", [*images, text]), _OPENING]
        conversation = Conversation(
            messages, reasoning=ReasoningRequest(enabled=False), continue_last=True
        )
        yield [QuestionPrompt(template.render(conversation).rendered, labels)]


def _yes_or_no(question: Question) -> list[str]:
    described = [(key, means) for key, means in reversed(question.options.items()) if means]
    return [*(f"{_WORDS[key]}: {_text(means)}" for key, means in described), "Answer Yes or No."]


def _lettered(question: Question, labels: list[str]) -> list[str]:
    lines = []
    for label, (key, means) in zip(labels, question.options.items(), strict=True):
        if means is None:
            lines.append(f"{label}. {key}")
        elif question.type == "score":
            lines.append(f"{label}. {_text(means)}")
        else:
            lines.append(f"{label}. {key}: {_text(means)}")
    return [*lines, "Answer with the letter of the best option."]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
