"""Rendering a conversation with a model's own chat template."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import jinja2

from corral.chat.conversation import Conversation, Message
from corral.chat.sandbox import compile_template
from corral.errors import InvalidRequest, ModelError
from corral.markers import ESCAPE, Markers

_CUT = f"{ESCAPE}cut{ESCAPE}here"
"""Escaped client text has no lone ESCAPE outside a marker, so it cannot spell this."""
_PROBE = "probe words"


class ChatTemplate:
    """Templates differ in what they accept, so each is probed and given what it understands."""

    def __init__(self, source: str, bos: str, eos: str, markers: Mapping[str, bool]) -> None:
        """`markers` says of each marker whether it is a control token."""
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(
                f"Its chat template is broken at line {error.lineno}: {error}"
            ) from None
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self._markers = Markers(markers)
        # Templates look for the likes of </think> in earlier replies, so those stay markers there.
        self._reply_markers = Markers(marker for marker, control in markers.items() if control)

        self._wants_parts = False
        if _PROBE not in self._probe(Message("user", _PROBE)):
            self._wants_parts = True
        self._knows_system = self._knows(Message("system", _PROBE))
        developer = Message("developer", _PROBE)
        # Most templates print whatever role they are given, which is not the same as knowing it.
        self._knows_developer = "developer" in source and self._knows(developer)

    def render(self, conversation: Conversation) -> str:
        messages = self._adapt(map(self._escape_message, conversation.messages))
        variables = self._escape(conversation.variables)
        if not conversation.continue_last:
            return self._render(messages, variables, conversation.add_generation_prompt)

        last = messages.pop()
        messages.append(replace(last, content=f"{last.content}{_CUT} "))
        prompt, cut, rest = self._render(messages, variables, False).rpartition(_CUT)
        if not cut:
            raise InvalidRequest(
                "This model's chat template drops the last message, so it cannot be continued.",
                param="messages",
            )
        trims = not rest.startswith(" ")
        return prompt.rstrip() if trims and last.content.strip() else prompt

    def _adapt(self, messages: Iterable[Message]) -> list[Message]:
        adapted: list[Message] = []
        instructions: list[str] = []
        for message in messages:
            if message.role == "developer" and not self._knows_developer:
                message = replace(message, role="system")
            if message.role == "system" and not self._knows_system:
                instructions.append(message.content)
                continue
            if instructions and message.role == "user":
                message = replace(message, content="\n\n".join([*instructions, message.content]))
            elif instructions:
                adapted.append(Message("user", "\n\n".join(instructions)))
            instructions = []
            adapted.append(message)
        return [*adapted, Message("user", "\n\n".join(instructions))] if instructions else adapted

    def _escape_message(self, message: Message) -> Message:
        markers = self._reply_markers if message.role == "assistant" else self._markers
        return Message(message.role, markers.escape(message.content), self._escape(message.name))

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._markers.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value

    def _render(self, messages: Iterable[Message], variables: dict[str, Any], opens: bool) -> str:
        given = {"messages": list(map(self._plain, messages)), "add_generation_prompt": opens}
        try:
            return self._template.render(variables | self._tokens | given)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InvalidRequest(
                f"This model's chat template refused the messages: {error}", param="messages"
            ) from error

    def _plain(self, message: Message) -> dict[str, Any]:
        text = message.content
        content = [{"type": "text", "text": text}] if self._wants_parts else text
        named = {"name": message.name} if message.name else {}
        return {"role": message.role, "content": content, **named}

    def _knows(self, instruction: Message) -> bool:
        return _PROBE in self._probe(instruction, Message("user", "Hello"))

    def _probe(self, *messages: Message) -> str:
        try:
            return self._render(messages, {}, True)
        except InvalidRequest:
            return ""
