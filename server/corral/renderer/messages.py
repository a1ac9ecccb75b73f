"""What the front asks of a renderer. Each request's type names the type of its reply.

Messages are pickled, because MessagePack cannot carry what they hold: clients' integers of any
size, calls' arguments that are not decoded yet, and schemas whose parts refer to one another.
"""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.decisions.questions import Inquiry, QuestionPrompt
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.template.chat_template import RenderedChat
from corral.protocol import Facts, Grammar, Marker, Media
from corral.protocol.framing import HEADER_SIZE

MOST_SECONDS = 5
"""The processor time that one request may take."""
MOST_BYTES = 512 * 2**20
"""The memory that a renderer may hold."""

Reply = TypeVar("Reply")


class TemplateSource(NamedTuple):
    text: str
    bos: str = ""
    eos: str = ""
    markers: Mapping[str, Marker] = {}
    rewinds: bool = True

    @classmethod
    def of(cls, facts: Facts) -> "TemplateSource":
        text = facts.chat_template
        assert text is not None
        return cls(text, facts.bos_token, facts.eos_token, facts.markers, facts.rewinds)


class Request(Generic[Reply]):
    """A renderer answers it with a `Reply` or a `CorralError`."""


class ProbeTemplate(Request[TemplateCapabilities]):
    pass


@dataclass
class RenderChat(Request[RenderedChat]):
    conversation: Conversation
    output: OutputFormat | None


@dataclass
class RenderQuestions(Request[list[list[QuestionPrompt]]]):
    inquiry: Inquiry
    image_bytes: int
    """The size of the images, whose data stays in the front."""


@dataclass
class BuildGrammar(Request[Grammar]):
    output: OutputFormat


@dataclass
class ParseMarkdown(Request[bytes]):
    text: str


class Envelope(NamedTuple):
    request: Request[Any]
    caller: str
    cache_scope: str | None
    template_id: str
    """A hash of the template's source. It is empty if the request needs no chat template."""
    source: TemplateSource | None
    """Each renderer is sent a source only once."""


class _Pickler(pickle.Pickler):
    """Leaves out the data of media. A template only places them, and the client puts them back."""

    dispatch_table = {Media: lambda media: (Media, (media.kind, b"", media.param))}


def frame(message: object) -> bytes:
    _Pickler(body := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    return body.tell().to_bytes(HEADER_SIZE) + body.getvalue()
