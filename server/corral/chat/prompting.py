"""Getting a whole conversation through a template, however strict or careless that is."""

import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from corral.chat.adapt import adapt
from corral.chat.conversation import Message, Tool
from corral.chat.habits import Habits
from corral.chat.memo import Memo
from corral.chat.renderer import Renderer, plain_tool
from corral.chat.writer import write_tools
from corral.errors import InvalidRequest

_WITNESS = re.compile(r"(?<![\w/<])\w{3,32}")
"""A word that survives trimming and quoting. Templates do remove the likes of `/no_think`."""
_USER = Message("user", "probe question")

_log = logging.getLogger(__name__)


class Prompter:
    def __init__(self, renderer: Renderer, habits: Habits) -> None:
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
        for habits, strictly in self._forms(has_tools=bool(tools)):
            given, instructions = dict(variables), ""
            if tools and habits.listing:
                given |= habits.listing.variables(list(map(plain_tool, tools)))
            elif tools and may_call:  # A taught model imitates the example even if it may not call.
                instructions = write_tools(habits.wire.calls.written, list(map(plain_tool, tools)))
            adapted = adapt(messages, habits, instructions, strictly=strictly)
            try:
                prompts.append(self._opened(self._renderer.render(adapted, given), given))
            except InvalidRequest as refusal:
                refusals.append(refusal)
                continue
            shown = [text for tool in tools[:1] for text in (tool.name, tool.description)]
            if _shows(prompts[-1], [*(shown if may_call else []), *self._texts(messages)]):
                self._log_once(habits, refusals)
                return prompts[-1]
        if not prompts:
            raise refusals[0]
        return prompts[0]

    def _forms(self, *, has_tools: bool) -> Iterator[tuple[Habits, bool]]:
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

    def _texts(self, messages: Sequence[Message]) -> Iterator[str]:
        tags = self._habits.wire.reasoning
        for message in messages:
            if tags and message.role == "assistant":  # Templates drop earlier reasoning on purpose.
                yield message.content.rpartition(tags.close)[2].partition(tags.open)[0]
            else:
                yield message.content
            for call in message.calls:
                yield next((each for each in call.arguments.values() if isinstance(each, str)), "")

    def _log_once(self, used: Habits, refusals: Sequence[InvalidRequest]) -> None:
        own = self._habits
        is_native = (used.listing, used.writes_calls) == (own.listing, own.writes_calls)
        if not (is_native or self._has_logged):
            self._has_logged = True
            _log.warning(
                "A chat template %s a request's tools or calls. They were written as text.",
                "refused" if refusals else "left out some of",
            )


def _shows(prompt: str, texts: Iterable[str]) -> bool:
    """Looks for one word of each text. Most come in order, so each search starts at the last."""
    at = 0
    for word in (found[0] for found in map(_WITNESS.search, texts) if found):
        at = prompt.find(word, max(at, 0))
        if at < 0 and word not in prompt and json.dumps(word)[1:-1] not in prompt:
            return False
    return True
