"""Finding out what a template understands, by rendering small conversations with it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from corral.chat.conversation import Message, Tool, ToolCall
from corral.chat.formats import CALL_FORMATS, GENERIC, REASONING, CallFormat, Reasoning
from corral.chat.parser import Call, ReplyParser, Syntax
from corral.chat.renderer import Renderer, plain_tool
from corral.chat.schemas import Node
from corral.chat.wire import Wire, fill
from corral.errors import InvalidRequest
from corral.protocol import Marker

_WORDS, _ASKED, _DESCRIBED, _RESULT = "probe words", "probe question", "probe use", "probe result"
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many"},
        "place": {"type": "string", "description": "Where"},
    },
    "required": ["count", "place"],
}
_TOOLS = [plain_tool(Tool("probe_tool", _DESCRIBED, _PARAMETERS))]
_CALLS = [ToolCall(f"probeid0{n}", "probe_tool", {"count": n, "place": f"at {n}"}) for n in (1, 2)]
_USER, _REPLY = Message("user", _ASKED), Message("assistant", "Hello")


@dataclass(frozen=True, kw_only=True)
class Habits:
    wire: Wire
    knows_system: bool
    knows_late_system: bool
    """Whether a system message may stand anywhere but first."""
    knows_developer: bool
    allows_repeats: bool
    """Whether one role may speak twice in a row."""
    lists_tools: bool
    writes_calls: bool
    writes_several_calls: bool
    writes_results: bool
    takes_words_and_reasoning: bool
    """Whether a message with calls may have both."""


def probe(renderer: Renderer, markers: Mapping[str, Marker]) -> Habits:
    def render(*messages: Message, **variables: object) -> str:
        try:
            return renderer.render(messages, variables)
        except InvalidRequest:
            return ""

    def replay(calls: CallFormat, count: int, message: Message = _REPLY) -> str:
        """What follows the question in a conversation with `count` calls and their results."""
        made = [
            replace(call, id=fill(calls.history_id, id=call.id, name=call.name, index=index))
            for index, call in enumerate(_CALLS[:count])
        ]
        results = [Message("tool", _RESULT, call.name, call_id=call.id) for call in made]
        messages = (_USER, replace(message, calls=made), *results)
        return render(*messages, tools=_TOOLS).rpartition(_ASKED)[2]

    if _ASKED not in render(_USER):
        renderer.wants_parts = True
    if not render(_USER, _REPLY, _USER):
        renderer.wants_reasoning = True
    source, system = renderer.source, Message("system", _WORDS)
    lists = _DESCRIBED in render(_USER, tools=_TOOLS)
    replays = {each.history_id: each for each in CALL_FORMATS}
    replayed = {history_id: replay(each, 1) for history_id, each in replays.items()}
    readers = [c for c in CALL_FORMATS if _reads(c, replayed[c.history_id], 1)]
    # Some rows differ only in what they wrap words in.
    reply = render(_USER, _REPLY, _USER)
    wrapping = (c for c in readers if c.wrapper and c.wrapper.opens[0] + _REPLY.content in reply)
    written = next(wrapping, readers[0] if readers else None)
    silent = _CALLS[0].arguments["place"] not in "".join(replayed.values())
    calls = written or (_hinted(source, markers) if lists and silent else None)
    thinker = replace(_REPLY, reasoning=_WORDS)
    return Habits(
        wire=Wire(calls or GENERIC, _reasoning(source), markers),
        knows_system=_WORDS in render(system, _USER),
        knows_late_system=_in_order(render(_USER, _REPLY, system, _USER), _REPLY.content, _WORDS),
        # Most templates print whatever role they are given, which is not the same as knowing it.
        knows_developer="developer" in source
        and _WORDS in render(replace(system, role="developer"), _USER),
        allows_repeats=_in_order(render(Message("user", _WORDS), _USER), _WORDS, _ASKED),
        lists_tools=lists and calls is not None,
        writes_calls=written is not None,
        writes_several_calls=written is not None and _reads(written, replay(written, 2), 2),
        writes_results=calls is not None and _RESULT in replayed[calls.history_id],
        takes_words_and_reasoning=bool(replay(calls or GENERIC, 1, thinker)),
    )


def _in_order(text: str, first: str, second: str) -> bool:
    return second in text.partition(first)[2]


def _reads(calls: CallFormat, text: str, count: int) -> bool:
    """Whether the parser for `calls` gets the probe's calls back from `text`."""
    wire = Wire(calls, None, {})
    start = text.find(wire.trigger(calls.heads[0]))
    if start < 0:
        return False
    parser = ReplyParser(Syntax(wire, {"probe_tool": Node.of(_PARAMETERS)}))
    parts = parser.feed(text[start:], last=True)
    expected = [json.dumps(call.arguments) for call in _CALLS[:count]]
    read = [part.text for part in parts if isinstance(part, Call)]
    return (parser.calls, read) == (count, expected)


def _hinted(source: str, markers: Mapping[str, Marker]) -> CallFormat | None:
    """For a template that lists tools and writes no calls: the format whose marker it has."""
    for calls in CALL_FORMATS:
        start = (calls.opening + calls.heads[0]).partition(">")[0] + ">"
        if start in markers or (start.startswith("<") and start in source):
            return calls
    return None


def _reasoning(source: str) -> Reasoning | None:
    # Some templates name only the closing tag, to cut earlier reasoning off.
    named = (r for r in REASONING if r.open in source or ("/" in r.close and r.close in source))
    return next(named, None)
