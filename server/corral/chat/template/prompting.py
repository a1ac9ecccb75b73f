"""Getting a whole conversation through a template, however strict or careless that is."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

from corral.chat.conversation import Message, Tool, ToolCall
from corral.chat.template.adapt import adapt
from corral.chat.template.capabilities import TemplateCapabilities
from corral.chat.template.jinja import JinjaTemplate, plain_tool
from corral.chat.tools.writer import write_tools
from corral.errors import InvalidRequest

_WITNESS = re.compile(r" (witness\d+)\.")

_log = logging.getLogger(__name__)
_logged_templates = WeakSet[JinjaTemplate]()


@dataclass(frozen=True)
class Prompter:
    """Renders one request's messages and tools."""

    template: JinjaTemplate
    caps: TemplateCapabilities
    tools: Sequence[Tool]
    may_call: bool

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The first prompt that shows every message, from the most natural form to the plainest."""
        prompts, refusals = [], []
        marked, marked_tools, witnesses = _with_witnesses(messages, self.tools, self.may_call)
        for caps, strict in self._forms():
            render = partial(self._render, caps, strict, variables)
            try:
                prompts.append(render(messages, self.tools))
                shown = _WITNESS.findall(render(marked, marked_tools))
            except InvalidRequest as refusal:
                refusals.append(refusal)
                continue
            if witnesses.issubset(shown):
                self._log_once(caps, "refused" if refusals else "left out some of")
                return prompts[-1]
        if not prompts:
            raise refusals[0]
        return prompts[0]

    def _render(
        self,
        caps: TemplateCapabilities,
        strict: bool,
        variables: Mapping[str, Any],
        messages: Sequence[Message],
        tools: Sequence[Tool],
    ) -> str:
        listed, instructions = list(map(plain_tool, tools)), ""
        if tools and caps.listing:
            variables = {**variables, caps.listing.variable: listed}
        elif tools and self.may_call:  # A taught model imitates the example even if it may not.
            instructions = write_tools(caps.markup.calls.written, listed)
        prompt = self.template.render(adapt(messages, caps, instructions, strict=strict), variables)
        # Some templates end a turn after a result, and then forget to begin the next one.
        end, opening = caps.reply_end, caps.generation_prompt
        forgot = variables.get("add_generation_prompt") and end.strip() and prompt.endswith(end)
        return prompt + opening if forgot and not opening.endswith(end) else prompt

    def _forms(self) -> Iterator[tuple[TemplateCapabilities, bool]]:
        """What to rely on the template for, and whether to `adapt` the messages strictly."""
        caps = self.caps
        yield caps, False
        yield caps, True
        if caps.knows_system:  # Some templates show the system message only if the user spoke last.
            yield (caps := replace(caps, knows_system=False)), True
        if caps.writes_calls or caps.writes_results:
            yield (caps := replace(caps, writes_calls=False, writes_results=False)), True
        if self.tools and caps.listing:
            yield replace(caps, listing=None), True

    def _log_once(self, used: TemplateCapabilities, fault: str) -> None:
        own = self.caps
        is_native = used.listing == own.listing and used.writes_calls == own.writes_calls
        if not (is_native or self.template in _logged_templates):
            _logged_templates.add(self.template)
            message = "A chat template %s a request's tools or calls. They were written as text."
            _log.warning(message, fault)


def _with_witnesses(
    messages: Sequence[Message], tools: Sequence[Tool], may_call: bool
) -> tuple[list[Message], list[Tool], set[str]]:
    """Copies in which each text ends in a unique word, its witness, and all of the witnesses.

    The client's own texts cannot tell what a template drops: they repeat, or are as short as `OK`.
    """
    witnesses: set[str] = set()

    def marked(text: str) -> str:
        witnesses.add(witness := f"witness{len(witnesses)}")
        return f"{text} {witness}."

    def copy(each: Message) -> Message:
        calls = [ToolCall(call.id, call.name, {"probe": marked("call")}) for call in each.calls]
        says_something = each.content.strip() or each.role == "tool"
        content = marked(each.content) if says_something else each.content
        return Message(each.role, content, each.name, each.reasoning, calls, each.call_id)

    listed = [replace(tool, description=marked(""), parameters={}) for tool in tools[:may_call]]
    return list(map(copy, messages)), listed or list(tools), witnesses
