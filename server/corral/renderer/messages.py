"""What the front asks of a process that renders, and how the two write to each other."""

import pickle
from collections.abc import Mapping
from typing import NamedTuple

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Inquiry
from corral.protocol import Facts, Marker

MOST_SECONDS = 5
"""Of the processor's time, for one order."""
MOST_BYTES = 512 * 2**20
"""Of the whole process's memory."""
HEADER_SIZE = 4


class TemplateSource(NamedTuple):
    text: str
    bos: str = ""
    eos: str = ""
    markers: Mapping[str, Marker] = {}
    rewinds: bool = True

    @classmethod
    def of(cls, facts: Facts) -> "TemplateSource":
        assert facts.chat_template is not None
        return cls(
            facts.chat_template, facts.bos_token, facts.eos_token, facts.markers, facts.rewinds
        )


class Order(NamedTuple):
    """With a conversation it asks for a turn, with only a template for the template's habits, and
    with only a format for the grammar of a raw prompt's answer. An inquiry asks for its prompts.
    """

    template: str = ""
    """A hash of the source."""
    conversation: Conversation | None = None
    output: OutputFormat | None = None
    inquiry: Inquiry | None = None
    source: TemplateSource | None = None
    """Sent to each process once."""
    caller: str = ""
    cache_scope: str | None = ""


def packed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_SIZE) + body
