"""From a conversation to a prompt, and to how its reply is to be held and read."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from os.path import commonprefix
from typing import Any, TypeAlias

from corral.chat import schemas
from corral.chat.adapt import adapt
from corral.chat.conversation import Conversation, Message, OutputFormat, Thinking, Tool
from corral.chat.escaping import Escaper
from corral.chat.freeform import enforced_parameters
from corral.chat.grammar import reply_grammar
from corral.chat.habits import probe
from corral.chat.parser import ReplyParser, Syntax
from corral.chat.renderer import Renderer, plain_tool
from corral.chat.writer import write_tools
from corral.errors import InvalidRequest
from corral.markers import ESCAPE, MEDIA_PLACE, SEAL, Markers
from corral.protocol import Grammar, Marker, ReasoningRules, Rendered
from corral.text_limit import check_text

_CUT = f"{ESCAPE}cut{ESCAPE}here"
"""Escaped client text has no lone ESCAPE outside a marker, so it cannot spell this."""

_NO_OPENING = {"add_generation_prompt": False}

Render: TypeAlias = Callable[[Sequence[Message], dict[str, Any]], str]

_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""Tokens of reasoning, for models that were not taught efforts."""


@dataclass(frozen=True)
class Turn:
    """A rendered conversation, ready for its reply."""

    rendered: Rendered
    syntax: Syntax
    opening: str
    """The start of the reply that the prompt already holds."""
    grammar: Grammar | None
    reasoning: ReasoningRules | None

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
        self._rewinds = rewinds
        self._renderer = Renderer(source, bos, eos)
        self.habits = probe(self._renderer, markers)
        self._markers = Markers(markers)
        # Templates look for the likes of </think> in earlier replies, so those stay markers there.
        self._reply_markers = Markers(text for text, marker in markers.items() if marker.control)

    def turn(self, conversation: Conversation, output: OutputFormat | None = None) -> Turn:
        wire, thinking = self.habits.wire, _settled(conversation)
        tools = conversation.callable_tools()
        rendered = self._rendered(conversation, thinking)
        prompt = rendered.text
        opening = self._opening(conversation, prompt)
        reasoning = wire.reasoning
        # In one format, the marker that closes reasoning also begins every reply.
        ambiguous = reasoning and wire.calls.wrapper and wire.calls.wrapper.close == reasoning.close
        closed = reasoning and not ambiguous and prompt.rstrip().endswith(reasoning.close)
        syntax = Syntax(
            wire,
            {tool.name: _arguments(tool) for tool in tools},
            may_think=not closed,
            has_format=output is not None,
            reasoning_shown=thinking.shown,
        )
        grammar = None
        if output or conversation.tools:
            grammar = reply_grammar(syntax, tools, conversation.tool_choice, output, opening)
        rules = None
        if reasoning and syntax.may_think:
            rules = ReasoningRules(
                open=reasoning.open,
                close=reasoning.close,
                opened=ReplyParser(syntax, opening).thinking,
                budget=self._budget(thinking),
                closing_words=thinking.budget_message,
            )
        return Turn(rendered, syntax, opening, grammar, rules)

    def _rendered(self, conversation: Conversation, thinking: Thinking) -> Rendered:
        escaper = partial(Escaper, self._markers, self._reply_markers)
        plain = self._escaped(conversation, thinking, first := escaper(seals=False))
        if not first.met_open_edge:
            return plain
        # Seals can change how a prompt is tokenized, so they stay only if they break a marker.
        sealed = self._escaped(conversation, thinking, escaper(seals=True))
        one, other = (self._markers.split(each.text)[1::2] for each in (plain, sealed))
        return plain if one == other else sealed

    def _escaped(self, conversation: Conversation, thinking: Thinking, escape: Escaper) -> Rendered:
        messages, media = list(map(escape.message, conversation.messages)), escape.media
        variables = _thinking_variables(thinking)
        variables |= {name: escape.value(value) for name, value in conversation.variables.items()}
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        tools = [plain_tool(escape.tool(tool)) for tool in conversation.tools]
        render = partial(self._render, tools=tools, conversation=conversation)
        text = (
            self._continued(messages, variables, render)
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

    def _continued(
        self, messages: Sequence[Message], variables: dict[str, Any], render: Render
    ) -> str:
        *earlier, last = messages
        marked = [*earlier, replace(last, content=f"{last.content}{_CUT} ")]
        prompt, cut, rest = render(marked, variables | _NO_OPENING).rpartition(_CUT)
        if not cut:
            raise InvalidRequest(
                "This model's chat template drops the last message, so it cannot be continued.",
                param="messages",
            )
        trims = not rest.startswith(" ")
        return prompt.rstrip() if trims and last.content.strip() else prompt

    def _render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        tools: list[dict[str, Any]],
        conversation: Conversation,
    ) -> str:
        habits, render = self.habits, self._renderer.render
        if tools and habits.lists_tools:
            try:
                return render(adapt(messages, habits), variables | {"tools": tools})
            except InvalidRequest:
                pass  # Templates that walk a schema fail on kinds that their authors never met.
        # A model that was not trained on tools imitates the example even when it may not call.
        listed = tools and conversation.tool_choice.mode != "none"
        instructions = write_tools(habits.wire.calls, tools) if listed else ""
        return render(adapt(messages, habits, instructions), variables)

    def _opening(self, conversation: Conversation, prompt: str) -> str:
        wire, prefill = self.habits.wire, ""
        if conversation.continue_last:
            prefill = conversation.messages[-1].content
            prefill = prefill if prompt[-1:].isspace() else prefill.rstrip()
            prompt = prompt.replace(SEAL, "").removesuffix(self._reply_markers.escape(prefill))
        starts = [wire.reasoning.open] if wire.reasoning else []
        starts += wire.calls.wrapper.opens if wire.calls.wrapper else ()
        return next(filter(prompt.rstrip().endswith, starts), "") + prefill

    def _budget(self, thinking: Thinking) -> int | None:
        if thinking.enabled is False:  # Some templates have no switch, and think regardless.
            return 0
        if thinking.budget is None and "reasoning_effort" not in self._renderer.source:
            return _EFFORT_BUDGETS.get(thinking.effort or "")
        return thinking.budget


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


def _settled(conversation: Conversation) -> Thinking:
    """Thinking, with whether it is on taken from wherever the request says so."""
    thinking = conversation.thinking
    by_effort = None if thinking.effort is None else thinking.effort != "none"
    said = (conversation.variables.get("enable_thinking"), thinking.enabled, by_effort)
    return replace(thinking, enabled=next((each for each in said if isinstance(each, bool)), None))


def _thinking_variables(thinking: Thinking) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if thinking.enabled is not None:
        variables = dict.fromkeys(("enable_thinking", "thinking"), thinking.enabled)
    if thinking.effort:
        variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(thinking.effort, thinking.effort)
    return variables
