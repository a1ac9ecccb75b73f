"""From a conversation to a prompt, and to how its reply is to be held and read."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any, TypeAlias

import msgspec

from corral.chat.conversation import (
    NAME_CHARACTER,
    Conversation,
    Message,
    OutputFormat,
    ReasoningRequest,
    Tool,
)
from corral.chat.grammar.check import checked
from corral.chat.grammar.reply import Policy, reply_grammar
from corral.chat.memo import Memo
from corral.chat.parser.reply import ReplyParser
from corral.chat.template.capabilities import probe
from corral.chat.template.escaping import Escaper
from corral.chat.template.jinja import JinjaTemplate
from corral.chat.template.prompting import Prompter
from corral.chat.template.reasoning import opened_tags
from corral.chat.tools import schemas
from corral.chat.tools.freeform import enforced_parameters
from corral.chat.tools.notation import ReasoningFormat
from corral.chat.tools.syntax import Syntax
from corral.chat.tools.wire import Wire
from corral.errors import InvalidRequest
from corral.protocol import Grammar, Marker, ReasoningRules, Rendered
from corral.text.limits import check_text
from corral.text.markers import ESCAPE, MEDIA_PLACE, SEAL, Markers

_CUT = f"{ESCAPE}cut{ESCAPE}here"
"""Escaped client text has no lone ESCAPE outside a marker, so it cannot spell this."""

_NO_OPENING = {"add_generation_prompt": False}

Render: TypeAlias = Callable[[Sequence[Message], dict[str, Any]], str]


@dataclass(frozen=True)
class RenderedChat:
    """A rendered conversation, ready for its reply."""

    rendered: Rendered
    syntax: Syntax
    opening: str
    """The start of the reply that the prompt already holds."""
    grammar: Grammar | None
    reasoning: ReasoningRules | None
    warnings: Sequence[str] = ()
    """What the grammar does not enforce of the tools' schemas, in sentences for the client."""

    @property
    def prompt(self) -> str:
        return self.rendered.text

    @property
    def tagged(self) -> frozenset[int]:
        """The tokens that the parser must be able to tell from text."""
        return frozenset(marker.token for marker in self.syntax.wire.markers.values())

    def parser(self) -> ReplyParser:
        return ReplyParser(self.syntax, self.opening)


class ChatTemplate:
    def __init__(
        self, source: str, bos: str, eos: str, markers: Mapping[str, Marker], rewinds: bool = True
    ) -> None:
        """For a model that cannot rewind, prompts say where their parts end."""
        renderer = JinjaTemplate(source, bos, eos)
        self.habits = probe(renderer, markers)
        self._prompter = Prompter(renderer, self.habits)
        self._rewinds = rewinds
        self._vocabulary = markers
        self._markers = Markers(markers)
        # Templates look for the likes of </think> in earlier replies, so those stay markers there.
        self._reply_markers = Markers(text for text, marker in markers.items() if marker.control)

    def turn(
        self,
        conversation: Conversation,
        output: OutputFormat | None = None,
        memo: Memo | None = None,
    ) -> RenderedChat:
        memo, thinking, tools = (
            memo or Memo(),
            _settled(conversation),
            conversation.callable_tools(),
        )
        if conversation.tool_choice.mode == "required":
            output = None  # The reply is a call, which then need not be told from an answer.
        rendered = self._rendered(conversation, thinking, memo)
        wire = self._wire_for(rendered.text, conversation)
        opening = self._opening(wire, conversation, rendered.text)
        parameters = {tool.name: _arguments(tool) for tool in tools}
        syntax = Syntax(wire, parameters, output is not None, thinking.shown)
        rules = self._reasoning_rules(syntax, thinking, opening)
        if not (output or conversation.tools):
            return RenderedChat(rendered, syntax, opening, None, rules)
        choice, taught = conversation.tool_choice, self.habits.is_taught
        policy = Policy(
            must_call=choice.mode == "required",
            # A taught model has no habit of ending its calls, and goes on inventing more.
            several_calls=not taught if choice.parallel is None else choice.parallel,
            words_after_calls=not taught,
            reasons_once=bool(rules and rules.budget is not None),
        )
        build = partial(reply_grammar, syntax, tools, policy, output)
        grammar, warnings = checked(build, memo, id(self), wire.reasoning, tools, policy, output)
        grammar = msgspec.structs.replace(grammar, opening=opening)
        return RenderedChat(rendered, syntax, opening, grammar, rules, warnings)

    def _wire_for(self, prompt: str, conversation: Conversation) -> Wire:
        wire, tags = self.habits.wire, None if conversation.continue_last else opened_tags(prompt)
        return (
            Wire(wire.calls, tags, self._vocabulary) if tags not in (None, wire.reasoning) else wire
        )

    def _reasoning_rules(
        self, syntax: Syntax, thinking: ReasoningRequest, opening: str
    ) -> ReasoningRules | None:
        wire, habits = syntax.wire, self.habits.reasoning
        if not (tags := wire.reasoning):
            return None
        closing = tags.close.join(habits.padding)
        if (wrapper := wire.calls.wrapper) and wrapper.required and not syntax.tools:
            closing += wrapper.opens[0]  # Otherwise the model would only open its reasoning again.
        heads = (wire.heads(each, each.opening) for each in syntax.calls_in_reasoning)
        any_name, names = f"{NAME_CHARACTER}+", "|".join(map(re.escape, syntax.tools))
        headers = [tags.open, *(wrapper.opens if wrapper else ())]
        return ReasoningRules(
            open=wire.tag(tags.open),
            close=wire.tag(tags.close),
            opens_anywhere=wire.begins_with_control(tags.open),
            call_heads=[p.pattern.replace(any_name, names) for each in heads for p in each.whole],
            headers=wire.phrases(
                *(each for each in headers if not wire.is_text(each))
            ).unfinished.pattern,
            opened=ReplyParser(syntax, opening).thinking,
            budget=habits.budget(thinking),
            # The client's words must not end the reasoning before their own end.
            closing_words=thinking.budget_message.replace(tags.close, ""),
            closing=closing,
        )

    def _rendered(
        self, conversation: Conversation, thinking: ReasoningRequest, memo: Memo
    ) -> Rendered:
        escaper = partial(Escaper, self._markers, self._reply_markers)
        plain = self._escaped(conversation, thinking, first := escaper(seals=False), memo)
        if not first.met_open_edge:
            return plain
        # Seals can change how a prompt is tokenized, so they stay only if they break a marker.
        sealed = self._escaped(conversation, thinking, escaper(seals=True), memo)
        one, other = (self._markers.split(each.text)[1::2] for each in (plain, sealed))
        return plain if one == other else sealed

    def _escaped(
        self, conversation: Conversation, thinking: ReasoningRequest, escape: Escaper, memo: Memo
    ) -> Rendered:
        messages, media = list(map(escape.message, conversation.messages)), escape.media
        variables = self.habits.reasoning.variables(thinking)
        variables |= {name: escape.value(value) for name, value in conversation.variables.items()}
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        tools = self._prompter.listed(list(map(escape.tool, conversation.tools)), memo)
        may_call = conversation.tool_choice.mode != "none"
        render = partial(self._prompter.render, tools=tools, may_call=may_call)
        text = (
            _continued(messages, variables, render, self.habits.wire.reasoning)
            if conversation.continue_last
            else render(messages, variables)
        )
        check_text(text, "messages")
        if len(set(MEDIA_PLACE.findall(text))) < len(media):
            message = (
                "This model's chat template drops the message that holds a picture or a sound."
            )
            raise InvalidRequest(message, param="messages")
        return Rendered(
            text, media, [] if self._rewinds else _boundaries(text, messages, variables, render)
        )

    def _opening(self, wire: Wire, conversation: Conversation, prompt: str) -> str:
        prefill = ""
        if conversation.continue_last:
            prefill = conversation.messages[-1].content
            prefill = prefill if prompt[-1:].isspace() else prefill.rstrip()
            prompt = prompt.replace(SEAL, "").removesuffix(self._reply_markers.escape(prefill))
        starts = [wire.reasoning.open] if wire.reasoning else []
        starts += wire.calls.wrapper.opens if wire.calls.wrapper else ()
        return next(filter(prompt.rstrip().endswith, starts), "") + prefill


def _continued(
    messages: Sequence[Message],
    variables: dict[str, Any],
    render: Render,
    tags: ReasoningFormat | None,
) -> str:
    *earlier, last = messages
    if earlier and tags and last.content.startswith(tags.open) and tags.close not in last.content:
        # A template would take reasoning that is still open for an answer, and close one before it.
        prompt = render(earlier, variables | {"add_generation_prompt": True})
        is_open = prompt.rstrip().endswith(tags.open)
        return (prompt.rpartition(tags.open)[0] if is_open else prompt) + last.content
    marked = [*earlier, replace(last, content=f"{last.content}{_CUT} ")]
    prompt, cut, rest = render(marked, variables | _NO_OPENING).rpartition(_CUT)
    if not cut:
        raise InvalidRequest(
            "This model's chat template drops the last message, so it cannot be continued.",
            param="messages",
        )
    trims = not rest.startswith(" ")
    return prompt.rstrip() if trims and last.content.strip() else prompt


def _arguments(tool: Tool) -> schemas.Node:
    schema = enforced_parameters(tool)
    return schemas.Node.of(schemas.parameters(schema, tool.param, strict=tool.strict))


def _boundaries(
    text: str, messages: Sequence[Message], variables: dict[str, Any], render: Render
) -> list[int]:
    """Where other prompts will part from this one: after its instructions, and its messages.

    The opening of the reply is not shared, since templates drop the reasoning of earlier replies.
    """
    instructions = takewhile(lambda message: message.role in ("system", "developer"), messages)
    others = (
        [*instructions, Message("user", _CUT)],
        [*messages, Message("assistant", _CUT), Message("user", _CUT)],
    )
    ends = []
    for other in others:
        with suppress(InvalidRequest):
            shared = commonprefix([text, render(other, variables | _NO_OPENING)])  # noqa: RUF071
            ends.append(len(shared))
    return ends


def _settled(conversation: Conversation) -> ReasoningRequest:
    """Thinking, with whether it is on taken from wherever the request says so."""
    thinking = conversation.thinking
    by_effort = None if thinking.effort is None else thinking.effort != "none"
    said = (conversation.variables.get("enable_thinking"), thinking.enabled, by_effort)
    return replace(thinking, enabled=next((each for each in said if isinstance(each, bool)), None))
