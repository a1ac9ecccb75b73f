"""How a template marks reasoning, and how a request's wishes about reasoning reach it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from corral.chat.conversation import Effort, Message, ReasoningRequest
from corral.chat.template.jinja import JinjaTemplate
from corral.chat.tools.formats import REASONING
from corral.chat.tools.notation import ReasoningFormat
from corral.protocol import Marker

_THOUGHT, _UNKNOWN_EFFORT = "probe thought", "probeeffort"
_USER = Message("user", "probe question")
_TAG_NAME = r"[^<>\s/'\"{}]*(?:think|thought|reason)[^<>\s/'\"{}]*"
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USUAL_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""Tokens of reasoning, for models that were not taught efforts."""


@dataclass(frozen=True)
class ReasoningSupport:
    tags: ReasoningFormat | None
    in_template: bool
    """False if only the vocabulary has the tags, in which case the model may never reason."""
    padding: tuple[str, str]
    """The white space that the model writes before and after its closing tag."""
    efforts: tuple[Effort, ...]
    """Those that the template knows, from the lowest."""

    def variables(self, thinking: ReasoningRequest) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if thinking.enabled is not None:
            variables = dict.fromkeys(("enable_thinking", "thinking"), thinking.enabled)
        if thinking.effort and self.efforts:
            variables |= dict.fromkeys(_EFFORT_VARIABLES, self._nearest(thinking.effort))
        return variables

    def budget(self, thinking: ReasoningRequest) -> int | None:
        if thinking.enabled is False:  # Some templates have no switch, and think regardless.
            return 0
        if thinking.budget is None and not self.efforts:
            return _EFFORT_BUDGETS.get(thinking.effort or "")
        return thinking.budget

    def _nearest(self, effort: Effort) -> Effort:
        """Of two that are as near, the one further from medium is what the client leant to."""
        rank, middle = _EFFORTS.index, _EFFORTS.index("medium")
        known = [each for each in self.efforts if each != "none" or effort == "none"]
        return min(
            known, key=lambda e: (abs(rank(e) - rank(effort)), -abs(rank(e) - middle), -rank(e))
        )


def with_probe_thought(message: Message) -> Message:
    return replace(message, reasoning=_THOUGHT)


def opened_tags(prompt: str) -> ReasoningFormat | None:
    """The reasoning that a prompt ends by opening. Some templates have a tag for each effort."""
    found = re.search(rf"<({_TAG_NAME})>\s*\Z", prompt[-80:])
    return _pair(found[1]) if found and not found[1].startswith("|") else None


def probe_reasoning(
    renderer: JinjaTemplate, markers: Mapping[str, Marker], more: str
) -> ReasoningSupport:
    """`more` is the rendering of a call that has the probe's thought beside it."""
    on, off = ({"enable_thinking": each, "thinking": each} for each in (True, False))
    thinker = with_probe_thought(Message("assistant", "probe reply"))
    replayed = renderer.attempt(_USER, thinker, add_generation_prompt=False, **on) + more
    if _THOUGHT not in replayed:
        renderer.wants_reasoning_part = True
        shown = renderer.attempt(_USER, thinker, add_generation_prompt=False, **on)
        renderer.wants_reasoning_part = any(each.open + _THOUGHT in shown for each in REASONING)
    tags = _tags_in(renderer.source, replayed)
    known = tags or next((r for r in REASONING if r.open in markers and r.close in markers), None)
    padding = _padding(known, replayed, renderer.attempt(_USER, **off)) if known else ("", "")
    return ReasoningSupport(known, tags is not None, padding, _efforts(renderer, on))


def _tags_in(source: str, replayed: str) -> ReasoningFormat | None:
    if found := re.search(rf"<([^<>\s/]+)>\s*{_THOUGHT}\s*</\1>", replayed):
        return _pair(found[1])
    if row := next((each for each in REASONING if each.open in source + replayed), None):
        return row
    # Some templates name only the closing tag, to cut earlier reasoning off.
    found = re.search(rf"</({_TAG_NAME})>", source)
    return _pair(found[1]) if found else None


def _pair(name: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{name}>", f"</{name}>")


def _padding(tags: ReasoningFormat, replayed: str, without_reasoning: str) -> tuple[str, str]:
    """A model that is made to close its reasoning in another way may never begin its answer."""
    opening, close = map(re.escape, (tags.open, tags.close))
    found = re.search(rf"{_THOUGHT}(\n?){close}(\n*)", replayed) or re.search(
        rf"{opening}\n?(\n?){close}(\n*)\Z", without_reasoning
    )
    if found:
        return found[1], found[2]
    return ("\n", "\n\n") if tags.close.startswith("</") else ("", "")


def _efforts(renderer: JinjaTemplate, variables: Mapping[str, Any]) -> tuple[Effort, ...]:
    def prompt(effort: str) -> str:
        return renderer.attempt(_USER, **variables, **dict.fromkeys(_EFFORT_VARIABLES, effort))

    if not any(name in renderer.source for name in _EFFORT_VARIABLES):
        return ()
    if not (unknown := prompt(_UNKNOWN_EFFORT)):  # It refuses what it does not know.
        return tuple(filter(prompt, _EFFORTS))
    known = {each for each in _EFFORTS if re.search(rf"""['"]{each}['"]""", renderer.source)}
    if len(known - {"none"}) < len(_USUAL_EFFORTS):  # It names only what is not its default.
        known.update(_USUAL_EFFORTS)
    heeds = any(prompt(each) != unknown for each in known)
    return tuple(each for each in _EFFORTS if each in known and heeds)
