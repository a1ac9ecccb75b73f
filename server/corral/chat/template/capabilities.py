"""Finding out what a template understands, by rendering small conversations with it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from corral.chat.conversation import Message, Tool, ToolCall
from corral.chat.parser.reply import Call, ReplyParser
from corral.chat.template.jinja import JinjaTemplate, plain_tool
from corral.chat.template.listing import Listing, probe_listing
from corral.chat.template.reasoning import ReasoningSupport, probe_reasoning, with_probe_thought
from corral.chat.tools.formats import CALL_FORMATS, TAUGHT
from corral.chat.tools.notation import CallFormat, fill
from corral.chat.tools.schemas import Node
from corral.chat.tools.syntax import Syntax
from corral.chat.tools.wire import Wire
from corral.errors import ModelError
from corral.protocol import Marker

_WORDS, _ASKED, _RESULT = "probe words", "probe question", "probe result"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many"},
        "place": {"type": "string", "description": "Where"},
    },
    "required": ["count", "place"],
}
_TOOL = plain_tool(Tool("probe_tool", "probe use", _PARAMETERS))
_CALLS = [ToolCall(f"probeid0{n}", "probe_tool", {"count": n, "place": f"at {n}"}) for n in (1, 2)]
_USER, _REPLY = Message("user", _ASKED), Message("assistant", "probe reply")
_SILENCE = Message("assistant", "")


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    wire: Wire
    reasoning: ReasoningSupport
    listing: Listing | None
    """None if the template does not list tools, or lists them for a format that is not known."""
    knows_system: bool
    knows_late_system: bool
    """Whether a system message may stand anywhere but first."""
    knows_developer: bool
    allows_repeats: bool
    """Whether one role may speak twice in a row."""
    writes_calls: bool
    writes_several_calls: bool
    writes_results: bool
    keeps_words_beside_calls: bool
    keeps_words_once_answered: bool
    """Whether the words beside a call are still shown when an answer has followed it."""
    takes_words_and_reasoning: bool
    """Whether a message with calls may have both."""
    reply_end: str
    """What follows the words of a finished reply."""
    generation_prompt: str
    """What begins the next reply."""

    @property
    def is_taught(self) -> bool:
        """Whether the model knows its tool format only from corral's instructions."""
        return self.wire.calls.name == TAUGHT.name


def probe(renderer: JinjaTemplate, markers: Mapping[str, Marker]) -> TemplateCapabilities:
    """Raises `ModelError` for a template that does not show what a user says."""
    _settle_message_form(renderer)
    render, system = renderer.attempt, Message("system", _WORDS)
    listing = probe_listing(renderer, _USER)
    tools = listing.variables([_TOOL]) if listing else {}

    def replay(calls: CallFormat, count: int, message: Message = _SILENCE, *more: Message) -> str:
        """What follows the question in a conversation with `count` calls and their results."""
        made = [
            replace(call, id=fill(calls.history_id, id=call.id, name=call.name, index=index))
            for index, call in enumerate(_CALLS[:count])
        ]
        results = [Message("tool", _RESULT, call.name, call_id=call.id) for call in made]
        messages = (_USER, replace(message, calls=made), *results, *more)
        return render(*messages, **tools).rpartition(_ASKED)[2]

    replayed = {each.history_id: each for each in CALL_FORMATS}
    replays = {history_id: replay(each, 1) for history_id, each in replayed.items()}
    readers = _readers(replays)
    # Some rows differ only in what they wrap words in.
    reply = render(_USER, _REPLY, _USER)
    wrapping = (c for c in readers if c.wrapper and c.wrapper.opens[0] + _REPLY.content in reply)
    written = next(wrapping, readers[0] if readers else None)
    silent = _CALLS[0].arguments["place"] not in "".join(replays.values())
    known = written or (_hinted(renderer.source, markers) if listing and silent else None)
    calls = known or TAUGHT
    reasoning = probe_reasoning(renderer, markers, replay(calls, 1, with_probe_thought(_SILENCE)))
    bare_result = render(_USER, _REPLY, Message("tool", _RESULT, "probe_tool"))
    finished, opened = (render(_USER, add_generation_prompt=each) for each in (False, True))
    return TemplateCapabilities(
        wire=Wire(calls, reasoning.tags, markers),
        reasoning=reasoning,
        listing=listing if known else None,
        knows_system=_WORDS in render(system, _USER),
        knows_late_system=_in_order(render(_USER, _REPLY, system, _USER), _REPLY.content, _WORDS),
        # Most templates print whatever role they are given, which is not the same as knowing it.
        knows_developer="developer" in renderer.source
        and _WORDS in render(replace(system, role="developer"), _USER),
        allows_repeats=_in_order(render(Message("user", _WORDS), _USER), _WORDS, _ASKED),
        writes_calls=written is not None,
        writes_several_calls=written is not None and _reads(written, replay(written, 2), 2),
        # A template that shows a result just as a user's words expects it to come with its tags.
        writes_results=known is not None
        and _RESULT in replays[calls.history_id]
        and bare_result != render(_USER, _REPLY, Message("user", _RESULT)),
        keeps_words_beside_calls=_REPLY.content in replay(calls, 1, _REPLY),
        keeps_words_once_answered=_WORDS
        in replay(calls, 1, replace(_REPLY, content=_WORDS), _REPLY),
        takes_words_and_reasoning=bool(replay(calls, 1, with_probe_thought(_REPLY))),
        reply_end=render(_USER, _REPLY, add_generation_prompt=False).partition(_REPLY.content)[2],
        generation_prompt=opened.removeprefix(finished) if opened.startswith(finished) else "",
    )


def _settle_message_form(renderer: JinjaTemplate) -> None:
    if _ASKED not in renderer.attempt(_USER):
        renderer.wants_parts = True
    if _ASKED not in renderer.attempt(_USER):
        renderer.wants_parts = False
        shown = renderer.render([_USER], {})
        raise ModelError(
            f"The chat template does not show the messages. Any prompt would be {shown[:80]!r}."
        )
    if not renderer.attempt(_USER, _REPLY, _USER):
        renderer.wants_reasoning = True


def _in_order(text: str, first: str, second: str) -> bool:
    return second in text.partition(first)[2]


def _readers(replays: Mapping[str, str]) -> list[CallFormat]:
    """The rows that write calls as the template does or, if none does, that can read them."""

    def writes(calls: CallFormat) -> bool:
        as_written = replace(calls.written, heads=calls.written.heads[:1])
        return _reads(replace(calls, written=as_written), replays[calls.history_id], 1)

    marked = (each for each in CALL_FORMATS if each.written.begins == "at its lead")
    readers = (each for each in marked if _reads(each, replays[each.history_id], 1))
    return list(filter(writes, CALL_FORMATS)) or list(readers)


def _reads(calls: CallFormat, text: str, count: int) -> bool:
    """Whether the parser gets the probe's calls back from `text`, with none of the variants."""
    wire = Wire(replace(calls, variants=()), None, {})
    heads = wire.heads(calls.written, calls.written.opening).whole
    if not (starts := [found.start() for head in heads if (found := head.search(text))]):
        return False
    parser = ReplyParser(Syntax(wire, {"probe_tool": Node.of(_PARAMETERS)}))
    parts = parser.feed(text[min(starts) :], last=True)
    expected = [json.dumps(call.arguments) for call in _CALLS[:count]]
    read = [part.text for part in parts if isinstance(part, Call)]
    return (parser.calls, read) == (count, expected)


def _hinted(source: str, markers: Mapping[str, Marker]) -> CallFormat | None:
    """For a template that lists tools and writes no calls: the format whose marker it has."""
    if hinted := next((each for each in CALL_FORMATS if each.hint and each.hint in source), None):
        return hinted
    for calls in CALL_FORMATS:
        start = calls.written.leads[0].partition(">")[0] + ">"
        if start in markers or (start.startswith("<") and start in source):
            return calls
    return None
