"""Writing tools and calls as text, for templates that do not."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from corral.chat.argument_grammar import BARE_KEY
from corral.chat.conversation import ToolCall
from corral.chat.formats import CallFormat, Json, Keywords, Quoted, Tagged
from corral.chat.wire import fill

_EXAMPLE = ToolCall("a1b2c3d4e", "tool_name", {"argument_name": "value"})


def write_tools(calls: CallFormat, tools: Sequence[Mapping[str, Any]]) -> str:
    """Instructions that list the tools, each given in OpenAI's shape."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    return (
        f"You have access to the following tools:\n<tools>\n{listed}\n</tools>\n\n"
        "When one of them can help, call it by replying in exactly this format:\n"
        f"{write_calls(calls, [_EXAMPLE])}\n"
        "Otherwise, and once you have a tool's response, answer in plain words."
    )


def write_results(results: Iterable[str]) -> str:
    written = "".join(f"<tool_response>\n{result}\n</tool_response>\n" for result in results)
    # Without the hint, a small model often answers a result by making the same call again.
    return written + "If that is all you need, give me your answer in plain words."


def write_calls(calls: CallFormat, made: Sequence[ToolCall]) -> str:
    written = []
    for index, call in enumerate(made):
        values = {"name": call.name, "id": call.id, "index": index}
        arguments = _arguments(calls, call.arguments)
        written.append(fill(calls.heads[0], **values) + arguments + fill(calls.tail, **values))
    return fill(calls.opening) + fill(calls.separator or "").join(written) + fill(calls.closing)


def _arguments(calls: CallFormat, arguments: Mapping[str, Any]) -> str:
    match calls.arguments:
        case Json():
            return _json(arguments)
        case Quoted(quote):
            return _quoted(arguments, quote)
        case Keywords():
            return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        case Tagged(opening, close):
            return "".join(
                fill(opening, key=key, is_text=_json(isinstance(value, str)))
                + (value if isinstance(value, str) else _json(value))
                + close
                for key, value in arguments.items()
            )


def _quoted(value: object, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(_quoted(item, quote) for item in value)}]"
    if isinstance(value, Mapping):
        keys = {key: key if BARE_KEY.fullmatch(key) else _json(key) for key in sorted(value)}
        return f"{{{','.join(f'{keys[key]}:{_quoted(value[key], quote)}' for key in keys)}}}"
    return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
