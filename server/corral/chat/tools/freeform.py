"""Tools that take free text, as OpenAI's `custom` tools do: functions of one string."""

import json
import re

from corral.chat.conversation import InputGrammar, Schema, Tool, ToolCall
from corral.chat.tools.lark_pattern import lark_pattern
from corral.errors import InvalidRequest

_KEY = "input"
_OPENING = f'{{"{_KEY}": "'
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_SURROGATE_PAIR = r"(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
_ESCAPE = rf'\\["\\/bfnrt]|\\u(?:{_SURROGATE_PAIR}|(?i:(?!d[89a-f])[0-9a-f]{{4}}))'
_WHOLE_CHARACTERS = re.compile(rf'(?:[^"\\]|{_ESCAPE})*')


def freeform_tool(name: str, description: str, grammar: InputGrammar | None, param: str) -> Tool:
    if grammar:
        description += "\n\nThe input must match this {} grammar:\n{}".format(*grammar)
    parameters = _parameters(description="The tool's whole input, as text.")
    return Tool(name, description.strip(), parameters, grammar is not None, param, grammar)


def enforced_parameters(tool: Tool) -> Schema:
    """The schema to enforce, in which a free-text tool's grammar has become a pattern."""
    if not tool.grammar:
        return tool.parameters
    syntax, definition = tool.grammar
    try:
        pattern = lark_pattern(definition) if syntax == "lark" else _ANCHORS.sub("", definition)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it is nested too deeply"
        message = f"{tool.param}: its Lark grammar cannot be enforced: {cause}."
        raise InvalidRequest(message, param=tool.param, code="invalid_format") from error
    return _parameters(pattern=f"^(?:{pattern})$")


def _parameters(**text: str) -> Schema:
    return {"type": "object", "properties": {_KEY: {"type": "string", **text}}, "required": [_KEY]}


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
