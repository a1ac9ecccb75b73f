"""Calling a chat template with messages as they are."""

from collections.abc import Iterable, Mapping
from typing import Any

import jinja2

from corral.chat.conversation import Message, Tool
from corral.chat.template.sandbox import compile_template
from corral.errors import InvalidRequest, ModelError

PROBE_USER = Message("user", "probe question")
_DEFAULTS = {"add_generation_prompt": True, "functions": "", "datetime": ""}
"""FireFunction's template fails without the last two."""


def plain_tool(tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | {**tool.parameters}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


class JinjaTemplate:
    def __init__(self, source: str, bos: str, eos: str) -> None:
        try:
            self._template = compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            cause = str(error).rstrip(".")
            message = f"The model's chat template is broken at line {error.lineno}: {cause}."
            raise ModelError(message) from None
        self.source = source
        self.wants_parts = False
        """Whether a message's content must be a list of parts."""
        self.wants_reasoning = False
        """Whether a message must have a `reasoning_content` field, even if that is empty."""
        self.wants_reasoning_part = False
        """Whether reasoning must be a part of the content, as it must for Mistral's templates."""
        self._tokens = {"bos_token": bos, "eos_token": eos}

    def render(self, messages: Iterable[Message], variables: Mapping[str, Any]) -> str:
        given = {"messages": list(map(self._plain, messages)), **self._tokens}
        try:
            return self._template.render({**_DEFAULTS, **variables, **given})
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = "it ran out of memory" if type(error) is MemoryError else str(error)[:1000]
            message = f"This model's chat template refused the messages: {cause}"
            raise InvalidRequest(message, param="messages") from error

    def attempt(self, *messages: Message, **variables: Any) -> str:
        """The prompt, or an empty text if the template refuses the messages."""
        try:
            return self.render(messages, variables)
        except InvalidRequest:
            return ""

    def _plain(self, message: Message) -> dict[str, Any]:
        plain: dict[str, Any] = {"role": message.role, "content": message.content}
        parts = [{"type": "text", "text": message.content}]
        if self.wants_reasoning_part and message.reasoning:
            plain["content"] = [{"type": "thinking", "thinking": message.reasoning}, *parts]
        elif self.wants_parts:
            plain["content"] = parts
        if self.wants_reasoning:
            plain["reasoning_content"] = ""
        if message.name:
            plain["name"] = message.name
        if message.reasoning:
            plain["reasoning_content"] = plain["thinking"] = message.reasoning
        if message.call_id:
            plain["tool_call_id"] = message.call_id
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            made = {"id": call.id, "type": "function", "function": function}
            plain.setdefault("tool_calls", []).append(made)
        return plain
