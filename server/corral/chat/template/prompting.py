"""Getting a whole conversation through a template, however strict or careless that is."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from corral.chat.conversation import Message, Tool
from corral.chat.memo import Memo
from corral.chat.template.adapt import adapt
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.template.jinja import JinjaTemplate, plain_tool
from corral.chat.tools.writer import write_tools
from corral.errors import InvalidRequest

_WITNESS = re.compile(r" (witness\d+)\.")
_USER = Message("user", "probe question")

_log = logging.getLogger(__name__)


class Prompter:
    def __init__(self, renderer: JinjaTemplate, habits: TemplateCapabilities) -> None:
        self._renderer = renderer
        self._habits = habits
        self._has_logged = False

    def listed(self, tools: Sequence[Tool], memo: Memo) -> Sequence[Tool]:
        """The tools in a form of which the template shows everything."""
        listing = self._habits.listing
        if not (tools and listing) or listing.prints_schemas:
            return tools

        def render(tool: Tool) -> str:
            return self._renderer.attempt(_USER, **listing.variables([plain_tool(tool)]))

        key = memo.key("listing", id(self), tools)
        return memo.get(key, lambda: [listing.complete(tool, render) for tool in tools])

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tools: Sequence[Tool],
        *,
        may_call: bool,
    ) -> str:
        """The first prompt that shows every message, from the most natural form to the plainest."""
        prompts, refusals = [], []
        marked_messages, marked_tools, witnesses = _with_witnesses(messages, tools, may_call)
        for habits, strictly in self._forms(has_tools=bool(tools)):
            render = partial(self._render, habits, strictly, variables, may_call)
            try:
                prompts.append(render(messages, tools))
                shown = _WITNESS.findall(render(marked_messages, marked_tools))
            except InvalidRequest as refusal:
                refusals.append(refusal)
                continue
            if witnesses.issubset(shown):
                self._log_once(habits, refusals)
                return prompts[-1]
        if not prompts:
            raise refusals[0]
        return prompts[0]

    def _render(
        self,
        habits: TemplateCapabilities,
        strictly: bool,
        variables: Mapping[str, Any],
        may_call: bool,
        messages: Sequence[Message],
        tools: Sequence[Tool],
    ) -> str:
        given, instructions = dict(variables), ""
        if tools and habits.listing:
            given |= habits.listing.variables(list(map(plain_tool, tools)))
        elif tools and may_call:  # A taught model imitates the example even if it may not call.
            instructions = write_tools(habits.wire.calls.written, list(map(plain_tool, tools)))
        adapted = adapt(messages, habits, instructions, strictly=strictly)
        return self._opened(self._renderer.render(adapted, given), given)

    def _forms(self, *, has_tools: bool) -> Iterator[tuple[TemplateCapabilities, bool]]:
        habits = self._habits
        yield habits, False
        yield habits, True
        if habits.knows_system:  # Some templates show it only beside a last message of the user's.
            yield (habits := replace(habits, knows_system=False)), True
        if habits.writes_calls or habits.writes_results:
            yield (habits := replace(habits, writes_calls=False, writes_results=False)), True
        if has_tools and habits.listing:
            yield replace(habits, listing=None), True

    def _opened(self, prompt: str, variables: Mapping[str, Any]) -> str:
        """Some templates end a turn after a result, and then forget to begin the next one."""
        end, opening = self._habits.reply_end, self._habits.generation_prompt
        forgot = variables.get("add_generation_prompt") and end.strip() and prompt.endswith(end)
        return prompt + opening if forgot and not opening.endswith(end) else prompt

    def _log_once(self, used: TemplateCapabilities, refusals: Sequence[InvalidRequest]) -> None:
        own = self._habits
        is_native = (used.listing, used.writes_calls) == (own.listing, own.writes_calls)
        if not (is_native or self._has_logged):
            self._has_logged = True
            _log.warning(
                "A chat template %s a request's tools or calls. They were written as text.",
                "refused" if refusals else "left out some of",
            )


def _with_witnesses(
    messages: Sequence[Message], tools: Sequence[Tool], may_call: bool
) -> tuple[list[Message], list[Tool], set[str]]:
    """Copies in which each text ends in a word of its own, and those words.

    The client's words cannot tell what a template drops: they repeat, or are as short as `OK`.
    """
    witnesses: set[str] = set()

    def marked(text: str) -> str:
        witnesses.add(witness := f"witness{len(witnesses)}")
        return f"{text} {witness}."

    def copy(message: Message) -> Message:
        calls = [replace(each, arguments={"probe": marked("call")}) for each in message.calls]
        says_something = message.content.strip() or message.role == "tool"
        content = marked(message.content) if says_something else message.content
        return replace(message, content=content, calls=calls)

    listed = [replace(tool, description=marked(""), parameters={}) for tool in tools[:may_call]]
    return list(map(copy, messages)), listed or list(tools), witnesses
