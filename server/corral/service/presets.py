"""Giving a conversation the defaults of its model, wherever the request has not chosen."""

from dataclasses import replace
from typing import Any

from corral.chat.conversation import Conversation, Message, ReasoningRequest
from corral.config.preset import PresetSettings

VERBOSITY_INSTRUCTIONS = {
    "low": "Keep your answers brief.",
    "high": "Give thorough, detailed answers.",
}
"""A dialect adds these for `verbosity`, and they do not replace a model's own `system`."""

_SWITCHES = frozenset({"enable_thinking", "thinking"})


def with_preset(conversation: Conversation, preset: PresetSettings) -> Conversation:
    reasoning, variables = _reasoning(conversation, preset)
    return replace(
        conversation,
        messages=_instructed(conversation, preset.system),
        reasoning=reasoning,
        variables=variables | dict(conversation.variables),
    )


def _instructed(conversation: Conversation, system: str) -> list[Message]:
    messages = list(conversation.messages)
    if not (system and messages):
        return messages
    first, *rest = messages
    if not first.is_instruction:
        return [Message("system", system), *messages]
    if first.content in VERBOSITY_INSTRUCTIONS.values():
        return [replace(first, content=f"{system}\n\n{first.content}"), *rest]
    return messages


def _reasoning(
    conversation: Conversation, preset: PresetSettings
) -> tuple[ReasoningRequest, dict[str, Any]]:
    """The reasoning to ask for, and those of the preset's variables that do not override it."""
    asked, variables = conversation.reasoning, dict(preset.chat_template_kwargs)
    switch = conversation.variables.get("enable_thinking", None if asked.implied else asked.enabled)
    effort = conversation.variables.get("reasoning_effort", asked.effort)
    if switch is None and effort is None:
        has_own = preset.enable_thinking is not None or preset.reasoning_effort
        if has_own:
            asked = replace(asked, enabled=preset.enable_thinking, effort=preset.reasoning_effort)
        return asked, variables
    # A request that only turns reasoning on still gets the preset's effort.
    keeps_effort = effort is None and switch is not False and preset.reasoning_effort != "none"
    overridden = _SWITCHES if keeps_effort else _SWITCHES | {"reasoning_effort"}
    variables = {name: value for name, value in variables.items() if name not in overridden}
    return replace(asked, effort=preset.reasoning_effort) if keeps_effort else asked, variables
