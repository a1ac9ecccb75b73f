"""From a conversation to its prompt, and to the grammar and the parser for its reply."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse, takewhile
from os.path import commonprefix
from typing import Any

import msgspec

from corral.chat.conversation import (
    NAME_CHARACTER,
    Conversation,
    Message,
    OutputFormat,
    ReasoningRequest,
)
from corral.chat.grammar.check import checked
from corral.chat.grammar.reply import ReplyPolicy, reply_grammar
from corral.chat.memo import Memo
from corral.chat.parser.reply import ReplyParser
from corral.chat.template.capabilities import probe
from corral.chat.template.escaping import Escaper
from corral.chat.template.jinja import JinjaTemplate
from corral.chat.template.prompting import Prompter
from corral.chat.template.reasoning import opened_tags
from corral.chat.tools.freeform import enforced_parameters
from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import ReasoningFormat
from corral.chat.tools.schemas.tidy import tool_parameters
from corral.chat.tools.syntax import ReplySyntax
from corral.errors import InvalidRequest
from corral.protocol import Grammar, Marker, ReasoningRules, Rendered
from corral.text.limits import check_text
from corral.text.markers import ESCAPE, MEDIA_PLACE, SEAL, Markers

_CUT = f"{ESCAPE}cut{ESCAPE}here"
"""Escaped client text has no lone ESCAPE outside a marker, so it cannot spell this."""
_NO_OPENING = {"add_generation_prompt": False}


@dataclass(frozen=True)
class RenderedChat:
    """A rendered conversation, ready for its reply."""

    rendered: Rendered
    syntax: ReplySyntax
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
        return frozenset(marker.token for marker in self.syntax.markup.markers.values())

    def parser(self) -> ReplyParser:
        return ReplyParser(self.syntax, self.opening)


class ChatTemplate:
    def __init__(
        self, source: str, bos: str, eos: str, markers: Mapping[str, Marker], rewinds: bool = True
    ) -> None:
        """If the KV memory cannot rewind, prompts list the boundaries that need a checkpoint."""
        self._template = JinjaTemplate(source, bos, eos)
        self.capabilities = probe(self._template, markers)
        self._rewinds = rewinds
        self._vocabulary = markers
        self._markers = Markers(markers)
        # Templates look for the likes of </think> in earlier replies, so those stay markers there.
        self._reply_markers = Markers(text for text, marker in markers.items() if marker.control)

    def render(
        self,
        conversation: Conversation,
        output: OutputFormat | None = None,
        memo: Memo | None = None,
    ) -> RenderedChat:
        memo, choice = memo or Memo(), conversation.tool_choice
        reasoning, tools = _reasoning_request(conversation), conversation.callable_tools()
        if choice.mode == "required":
            output = None  # The reply is a call, which then need not be told from an answer.
        rendered = self._prompt(conversation, reasoning, memo)
        markup = self.capabilities.markup
        tags = None if conversation.continue_last else opened_tags(rendered.text)
        if tags not in (None, markup.reasoning):
            markup = Markup(markup.calls, tags, self._vocabulary)
        opening = self._opening(markup, conversation, rendered.text)
        parameters = {
            tool.name: tool_parameters(enforced_parameters(tool), tool.param, strict=tool.strict)
            for tool in tools
        }
        syntax = ReplySyntax(markup, parameters, output is not None, reasoning.shown)
        rules = self._reasoning_rules(syntax, reasoning, opening)
        if not (output or conversation.tools):
            return RenderedChat(rendered, syntax, opening, None, rules)
        taught = self.capabilities.is_taught
        policy = ReplyPolicy(
            must_call=choice.mode == "required",
            # A taught model was never trained to end its calls, and goes on inventing more.
            several_calls=not taught if choice.parallel is None else choice.parallel,
            content_after_calls=not taught,
            reasons_once=bool(rules and rules.budget is not None),
        )
        build = partial(reply_grammar, syntax, tools, policy, output)
        grammar, warnings = checked(build, memo, id(self), markup.reasoning, tools, policy, output)
        grammar = msgspec.structs.replace(grammar, opening=opening)
        return RenderedChat(rendered, syntax, opening, grammar, rules, warnings)

    def _reasoning_rules(
        self, syntax: ReplySyntax, request: ReasoningRequest, opening: str
    ) -> ReasoningRules | None:
        markup, support = syntax.markup, self.capabilities.reasoning
        if not (tags := markup.reasoning):
            return None
        closing = tags.close.join(support.padding)
        if markup.calls.wraps_all_content and not syntax.tools:
            closing += markup.calls.content_opens[0]  # It keeps the model from reasoning again.
        heads = (markup.heads(each, each.opening) for each in syntax.calls_in_reasoning)
        any_name, names = f"{NAME_CHARACTER}+", "|".join(map(re.escape, syntax.tools))
        headers = filterfalse(markup.is_text, [tags.open, *markup.calls.content_opens])
        return ReasoningRules(
            open=markup.tag(tags.open),
            close=markup.tag(tags.close),
            opens_anywhere=markup.begins_with_control(tags.open),
            call_heads=[p.pattern.replace(any_name, names) for each in heads for p in each.whole],
            headers=markup.phrases(*headers).unfinished.pattern,
            opened=ReplyParser(syntax, opening).in_reasoning,
            budget=support.budget(request),
            # The client's message must not close the reasoning early.
            closing_words=request.budget_message.replace(tags.close, ""),
            closing=closing,
        )

    def _prompt(
        self, conversation: Conversation, request: ReasoningRequest, memo: Memo
    ) -> Rendered:
        escaper = partial(Escaper, self._markers, self._reply_markers)
        unsealed = escaper(with_seals=False)
        plain = self._escaped_prompt(conversation, request, unsealed, memo)
        if not unsealed.met_open_edge:
            return plain
        # Seals can change how a prompt is tokenized, so they stay only if they break a marker.
        sealed = self._escaped_prompt(conversation, request, escaper(with_seals=True), memo)
        one, other = (self._markers.split(each.text)[1::2] for each in (plain, sealed))
        return plain if one == other else sealed

    def _escaped_prompt(
        self, conversation: Conversation, request: ReasoningRequest, escape: Escaper, memo: Memo
    ) -> Rendered:
        caps, messages = self.capabilities, list(map(escape.message, conversation.messages))
        variables = caps.reasoning.variables(request)
        variables |= {name: escape.value(value) for name, value in conversation.variables.items()}
        variables["add_generation_prompt"] = conversation.add_generation_prompt
        tools = list(map(escape.tool, conversation.tools))
        if tools and (listing := caps.listing) and not listing.prints_schemas:
            key = memo.key("listing", id(self), tools)
            tools = memo.get(key, lambda: [listing.complete(t, self._template) for t in tools])
        prompter = Prompter(self._template, caps, tools, conversation.tool_choice.mode != "none")
        if conversation.continue_last:
            text = _continued(prompter, messages, variables, caps.markup.reasoning)
        else:
            text = prompter.render(messages, variables)
        check_text(text, "messages")
        if len(set(MEDIA_PLACE.findall(text))) < len(escape.media):
            fault = "drops the message that holds a picture or a sound"
            raise InvalidRequest(f"This model's chat template {fault}.", param="messages")
        boundaries = [] if self._rewinds else _boundaries(prompter, messages, variables, text)
        return Rendered(text, escape.media, boundaries)

    def _opening(self, markup: Markup, conversation: Conversation, prompt: str) -> str:
        """The start of the reply that the prompt holds: an open tag, and any continued content."""
        prefill = ""
        if conversation.continue_last:
            prefill = conversation.messages[-1].content
            prefill = prefill if prompt[-1:].isspace() else prefill.rstrip()
            prompt = prompt.replace(SEAL, "").removesuffix(self._reply_markers.escape(prefill))
        starts = [markup.reasoning.open] if markup.reasoning else []
        starts += markup.calls.content_opens
        return next(filter(prompt.rstrip().endswith, starts), "") + prefill


def _continued(
    prompter: Prompter,
    messages: list[Message],
    variables: dict[str, Any],
    tags: ReasoningFormat | None,
) -> str:
    """A prompt that ends where the last message's content does."""
    *earlier, last = messages
    if earlier and tags and last.content.startswith(tags.open) and tags.close not in last.content:
        # A template would take reasoning that is still open for an answer, and close one before it.
        prompt = prompter.render(earlier, variables | {"add_generation_prompt": True})
        is_open = prompt.rstrip().endswith(tags.open)
        return (prompt.rpartition(tags.open)[0] if is_open else prompt) + last.content
    marked = [*earlier, replace(last, content=f"{last.content}{_CUT} ")]
    prompt, cut, rest = prompter.render(marked, variables | _NO_OPENING).rpartition(_CUT)
    if not cut:
        message = "This model's chat template drops the last message, so it cannot be continued."
        raise InvalidRequest(message, param="messages")
    trims = not rest.startswith(" ")
    return prompt.rstrip() if trims and last.content.strip() else prompt


def _boundaries(
    prompter: Prompter, messages: list[Message], variables: dict[str, Any], text: str
) -> list[int]:
    """Where later prompts will diverge from this one: after its instructions and its messages.

    The opening of the reply is not shared, since templates drop the reasoning of earlier replies.
    """
    instructions = takewhile(lambda message: message.is_instruction, messages)
    user, ends = Message("user", _CUT), []
    for other in ([*instructions, user], [*messages, Message("assistant", _CUT), user]):
        with suppress(InvalidRequest):
            prompt = prompter.render(other, variables | _NO_OPENING)
            ends.append(len(commonprefix([text, prompt])))  # noqa: RUF071 (these are no paths)
    return ends


def _reasoning_request(conversation: Conversation) -> ReasoningRequest:
    """A request can switch reasoning in three ways, of which the first that it uses counts."""
    request = conversation.reasoning
    by_effort = None if request.effort is None else request.effort != "none"
    said = (conversation.variables.get("enable_thinking"), request.enabled, by_effort)
    return replace(request, enabled=next((each for each in said if isinstance(each, bool)), None))
