"""Tools that take free text, as OpenAI's `custom` tools do: functions of one string."""

import json
import re
from typing import Literal

from corral.chat.conversation import Tool, ToolCall

_KEY = "input"
_OPENING = f'{{"{_KEY}": "'
_SURROGATE_PAIR = r"(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
_ESCAPE = rf'\\["\\/bfnrt]|\\u(?:{_SURROGATE_PAIR}|(?i:(?!d[89a-f])[0-9a-f]{{4}}))'
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]|{_ESCAPE})*')


def freeform_tool(
    name: str,
    description: str,
    grammar: tuple[Literal["lark", "regex"], str] | None,
    param: str,
) -> Tool:
    """A regular expression is enforced. A Lark grammar is only shown, since it is not JSON."""
    text: dict[str, str] = {"type": "string", "description": "The tool's whole input, as text."}
    if grammar:
        syntax, definition = grammar
        description += f"\n\nThe input must match this {syntax} grammar:\n{definition}"
        if syntax == "regex":
            text["pattern"] = f"^(?:{definition})$"
    parameters = {"type": "object", "properties": {_KEY: text}, "required": [_KEY]}
    return Tool(name, description.strip(), parameters, param=param)


def freeform_call(call_id: str, name: str, text: str) -> ToolCall:
    return ToolCall(call_id, name, {_KEY: text})


class FreeformText:
    """Takes the text out of one call's arguments, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._inside = False

    def feed(self, arguments: str) -> str:
        self._unread += arguments
        if not self._inside:
            if not self._unread.startswith(_OPENING):
                return ""
            self._unread, self._inside = self._unread.removeprefix(_OPENING), True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole is not None
        self._unread = self._unread[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        return text
