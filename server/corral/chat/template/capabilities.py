"""Finding out what a template understands, by rendering small conversations with it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from corral.chat.conversation import Message, Tool, ToolCall
from corral.chat.parser.reply import Call, ReplyParser
from corral.chat.template.jinja import PROBE_USER, JinjaTemplate, plain_tool
from corral.chat.template.listing import ToolListing, probe_listing
from corral.chat.template.reasoning import ReasoningSupport, probe_reasoning, with_probe_reasoning
from corral.chat.tools.formats import CALL_FORMATS, TAUGHT
from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import CallFormat
from corral.chat.tools.schemas.node import SchemaNode
from corral.chat.tools.syntax import ReplySyntax
from corral.errors import ModelError
from corral.protocol import Marker

_WORDS, _ASKED, _RESULT = "probe words", PROBE_USER.content, "probe result"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many"},
        "place": {"type": "string", "description": "Where"},
    },
    "required": ["count", "place"],
}
_TOOL = plain_tool(Tool("probe_tool", "probe use", _PARAMETERS))
_CALLS = [ToolCall("", "probe_tool", {"count": n, "place": f"at {n}"}) for n in (1, 2)]
_USER, _REPLY, _SILENCE = PROBE_USER, Message("assistant", "probe reply"), Message("assistant", "")


@dataclass(frozen=True, kw_only=True)
class TemplateCapabilities:
    markup: Markup
    reasoning: ReasoningSupport
    listing: ToolListing | None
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
    keeps_content_beside_calls: bool
    keeps_content_once_answered: bool
    """Whether the content beside a call is still shown when an answer has followed."""
    takes_content_and_reasoning: bool
    """Whether a message with calls may have both."""
    reply_end: str
    """What follows the content of a finished reply."""
    generation_prompt: str
    """What begins the next reply."""

    @property
    def is_taught(self) -> bool:
        """Whether the model knows its tool format only from corral's instructions."""
        return self.markup.calls.name == TAUGHT.name


def probe(template: JinjaTemplate, markers: Mapping[str, Marker]) -> TemplateCapabilities:
    """Raises `ModelError` for a template that does not show what a user says."""
    _settle_message_form(template)
    render, system = template.attempt, Message("system", _WORDS)
    listing = probe_listing(template)
    tools = {listing.variable: [_TOOL]} if listing else {}

    def replay(calls: CallFormat, count: int, message: Message = _SILENCE, *more: Message) -> str:
        """What follows the question in a conversation with `count` calls and their results."""
        made = [calls.in_history(call, number) for number, call in enumerate(_CALLS[:count])]
        results = [Message("tool", _RESULT, call.name, call_id=call.id) for call in made]
        messages = (_USER, replace(message, calls=made), *results, *more)
        return render(*messages, **tools).rpartition(_ASKED)[2]

    replayed = {each.history_id: each for each in CALL_FORMATS}
    replays = {history_id: replay(each, 1) for history_id, each in replayed.items()}
    matching = _matching_formats(replays)
    # Some formats differ only in what they wrap content in.
    reply = render(_USER, _REPLY, _USER)
    wrapping = (c for c in matching if c.wrapper and c.wrapper.opens[0] + _REPLY.content in reply)
    written = next(wrapping, matching[0] if matching else None)
    silent = _CALLS[0].arguments["place"] not in "".join(replays.values())
    known = written or (_hinted(template.source, markers) if listing and silent else None)
    calls = known or TAUGHT
    reasoning = probe_reasoning(template, markers, replay(calls, 1, with_probe_reasoning(_SILENCE)))
    bare_result = render(_USER, _REPLY, Message("tool", _RESULT, "probe_tool"))
    finished, opened = (render(_USER, add_generation_prompt=each) for each in (False, True))
    return TemplateCapabilities(
        markup=Markup(calls, reasoning.tags, markers),
        reasoning=reasoning,
        listing=listing if known else None,
        knows_system=_WORDS in render(system, _USER),
        knows_late_system=_in_order(render(_USER, _REPLY, system, _USER), _REPLY.content, _WORDS),
        # Most templates print whatever role they are given, which is not the same as knowing it.
        knows_developer="developer" in template.source
        and _WORDS in render(replace(system, role="developer"), _USER),
        allows_repeats=_in_order(render(Message("user", _WORDS), _USER), _WORDS, _ASKED),
        writes_calls=written is not None,
        writes_several_calls=written is not None and _reads(written, replay(written, 2), 2),
        # A template that shows a result just as a user's message expects it to come with its tags.
        writes_results=known is not None
        and _RESULT in replays[calls.history_id]
        and bare_result != render(_USER, _REPLY, Message("user", _RESULT)),
        keeps_content_beside_calls=_REPLY.content in replay(calls, 1, _REPLY),
        keeps_content_once_answered=_WORDS
        in replay(calls, 1, replace(_REPLY, content=_WORDS), _REPLY),
        takes_content_and_reasoning=bool(replay(calls, 1, with_probe_reasoning(_REPLY))),
        reply_end=render(_USER, _REPLY, add_generation_prompt=False).partition(_REPLY.content)[2],
        generation_prompt=opened.removeprefix(finished) if opened.startswith(finished) else "",
    )


def _settle_message_form(template: JinjaTemplate) -> None:
    """Find out which fields the template needs in a message, and note that on it."""
    template.wants_parts = _ASKED not in template.attempt(_USER)
    if _ASKED not in template.attempt(_USER):
        template.wants_parts = False
        shown = template.render([_USER], {})
        raise ModelError(
            f"The chat template does not show the messages. Any prompt would be {shown[:80]!r}."
        )
    template.wants_reasoning = not template.attempt(_USER, _REPLY, _USER)


def _in_order(text: str, first: str, second: str) -> bool:
    return second in text.partition(first)[2]


def _matching_formats(replays: Mapping[str, str]) -> list[CallFormat]:
    """The formats that write calls as the template does or, if none does, that can read them."""

    def writes(calls: CallFormat) -> bool:
        as_written = replace(calls.written, heads=calls.written.heads[:1])
        return _reads(replace(calls, written=as_written), replays[calls.history_id], 1)

    marked = (each for each in CALL_FORMATS if each.written.begins == "at its lead")
    readers = (each for each in marked if _reads(each, replays[each.history_id], 1))
    return list(filter(writes, CALL_FORMATS)) or list(readers)


def _reads(calls: CallFormat, text: str, count: int) -> bool:
    """Whether the parser gets the probe's calls back from `text`, with none of the variants."""
    markup = Markup(replace(calls, variants=()), None, {})
    heads = markup.heads(calls.written, calls.written.opening).whole
    if not (starts := [found.start() for head in heads if (found := head.search(text))]):
        return False
    parser = ReplyParser(ReplySyntax(markup, {"probe_tool": SchemaNode.of(_PARAMETERS)}))
    parts = parser.feed(text[min(starts) :], last=True)
    expected = [json.dumps(call.arguments) for call in _CALLS[:count]]
    read = [part.text for part in parts if isinstance(part, Call)]
    return (parser.calls, read) == (count, expected)


def _hinted(source: str, markers: Mapping[str, Marker]) -> CallFormat | None:
    """The format whose marker occurs in a template that lists tools but writes no calls."""
    if hinted := next((each for each in CALL_FORMATS if each.hint and each.hint in source), None):
        return hinted
    for calls in CALL_FORMATS:
        start = calls.written.leads[0].partition(">")[0] + ">"
        if start in markers or (start.startswith("<") and start in source):
            return calls
    return None
