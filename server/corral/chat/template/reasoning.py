"""How a template marks reasoning, and how a request's wishes about reasoning reach it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from corral.chat.conversation import Message, ReasoningRequest
from corral.chat.template.jinja import PROBE_USER, JinjaTemplate
from corral.chat.tools.formats import REASONING
from corral.chat.tools.notation import ReasoningFormat
from corral.protocol import Marker
from corral.protocol.values import Effort

_REASONING, _UNKNOWN_EFFORT = "probe thought", "probeeffort"
_TAG_NAME = r"[^<>\s/'\"{}]*(?:think|thought|reason)[^<>\s/'\"{}]*"
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USUAL_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_EFFORT_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_EFFORT_BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}
"""The tokens of reasoning that an effort allows, for models that were not taught efforts."""


@dataclass(frozen=True)
class ReasoningSupport:
    tags: ReasoningFormat | None
    in_template: bool
    """False if only the vocabulary has the tags, in which case the model may never reason."""
    padding: tuple[str, str]
    """The white space that the model writes before and after its closing tag."""
    efforts: tuple[Effort, ...]
    """The efforts that the template knows, from the lowest."""

    def variables(self, request: ReasoningRequest) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if request.enabled is not None:
            variables = dict.fromkeys(("enable_thinking", "thinking"), request.enabled)
        if request.effort and self.efforts:
            variables |= dict.fromkeys(_EFFORT_VARIABLES, self._nearest(request.effort))
        return variables

    def budget(self, request: ReasoningRequest) -> int | None:
        if request.enabled is False:  # Some templates have no switch, and reason regardless.
            return 0
        if request.budget is None and not self.efforts:
            return _EFFORT_BUDGETS.get(request.effort or "")
        return request.budget

    def _nearest(self, effort: Effort) -> Effort:
        """A tie goes to the effort further from medium, since the client asked to move that way."""
        rank, middle = _EFFORTS.index, _EFFORTS.index("medium")
        known = [each for each in self.efforts if each != "none" or effort == "none"]
        return min(
            known, key=lambda e: (abs(rank(e) - rank(effort)), -abs(rank(e) - middle), -rank(e))
        )


def with_probe_reasoning(message: Message) -> Message:
    return replace(message, reasoning=_REASONING)


def opened_tags(prompt: str) -> ReasoningFormat | None:
    """The reasoning tags that a prompt leaves open. Some templates have a pair for each effort."""
    found = re.search(rf"<({_TAG_NAME})>\s*\Z", prompt[-80:])
    return _pair(found[1]) if found and not found[1].startswith("|") else None


def probe_reasoning(
    template: JinjaTemplate, markers: Mapping[str, Marker], call_prompt: str
) -> ReasoningSupport:
    """`call_prompt` is the rendering of a call that has the probe's reasoning beside it."""
    on, off = ({"enable_thinking": each, "thinking": each} for each in (True, False))
    reasoned = with_probe_reasoning(Message("assistant", "probe reply"))
    replayed = (
        template.attempt(PROBE_USER, reasoned, add_generation_prompt=False, **on) + call_prompt
    )
    if _REASONING not in replayed:
        template.wants_reasoning_part = True
        shown = template.attempt(PROBE_USER, reasoned, add_generation_prompt=False, **on)
        template.wants_reasoning_part = any(each.open + _REASONING in shown for each in REASONING)
    tags = _tags_in(template.source, replayed)
    known = tags or next((r for r in REASONING if r.open in markers and r.close in markers), None)
    padding = _padding(known, replayed, template.attempt(PROBE_USER, **off)) if known else ("", "")
    return ReasoningSupport(known, tags is not None, padding, _efforts(template, on))


def _tags_in(source: str, replayed: str) -> ReasoningFormat | None:
    if found := re.search(rf"<([^<>\s/]+)>\s*{_REASONING}\s*</\1>", replayed):
        return _pair(found[1])
    if row := next((each for each in REASONING if each.open in source + replayed), None):
        return row
    # Some templates name only the closing tag, to cut earlier reasoning off.
    found = re.search(rf"</({_TAG_NAME})>", source)
    return _pair(found[1]) if found else None


def _pair(name: str) -> ReasoningFormat:
    return ReasoningFormat(f"<{name}>", f"</{name}>")


def _padding(tags: ReasoningFormat, replayed: str, without_reasoning: str) -> tuple[str, str]:
    """The white space around the closing tag. With any other, the model may never answer."""
    opening, close = map(re.escape, (tags.open, tags.close))
    found = re.search(rf"{_REASONING}(\n?){close}(\n*)", replayed) or re.search(
        rf"{opening}\n?(\n?){close}(\n*)\Z", without_reasoning
    )
    if found:
        return found[1], found[2]
    return ("\n", "\n\n") if tags.close.startswith("</") else ("", "")


def _efforts(template: JinjaTemplate, variables: Mapping[str, Any]) -> tuple[Effort, ...]:
    def prompt(effort: str) -> str:
        return template.attempt(PROBE_USER, **variables, **dict.fromkeys(_EFFORT_VARIABLES, effort))

    if not any(name in template.source for name in _EFFORT_VARIABLES):
        return ()
    if not (unknown := prompt(_UNKNOWN_EFFORT)):  # The template refuses what it does not know.
        return tuple(filter(prompt, _EFFORTS))
    known = {each for each in _EFFORTS if re.search(rf"""['"]{each}['"]""", template.source)}
    if len(known - {"none"}) < len(_USUAL_EFFORTS):  # A template need not name them all.
        known.update(_USUAL_EFFORTS)
    heeds = any(prompt(each) != unknown for each in known)
    return tuple(each for each in _EFFORTS if each in known and heeds)
