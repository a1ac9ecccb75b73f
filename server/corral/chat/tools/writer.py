"""Writing tools and calls as text, for templates that do not."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from corral.chat.conversation import ToolCall
from corral.chat.tools.notation import (
    BARE_KEY,
    CallSyntax,
    JsonArguments,
    KeywordArguments,
    QuotedArguments,
    TaggedArguments,
    fill,
)
from corral.chat.tools.schemas.node import json_types

_EXAMPLE = ToolCall("a1b2c3d4e", "tool_name", {"argument_name": "value"})


def write_tools(calls: CallSyntax, tools: Sequence[Mapping[str, Any]]) -> str:
    """Instructions that list the tools, each given in OpenAI's shape."""
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    return (
        f"You have access to the following tools:\n<tools>\n{listed}\n</tools>\n\n"
        "When one of them can help, call it by replying in exactly this format:\n"
        f"{write_calls(calls, [_EXAMPLE])}\n"
        "Otherwise, and once you have a tool's response, answer in plain words."
    )


def write_results(results: Iterable[str], *, taught: bool) -> str:
    written = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
    # Without the hint, a small model often answers a result by making the same call again.
    return written + "\nIf that is all you need, give me your answer in plain words." * taught


def write_calls(calls: CallSyntax, made: Sequence[ToolCall]) -> str:
    written, closer = [], next(iter(calls.closers), "")
    for index, call in enumerate(made):
        values = {"name": call.name, "id": call.id, "index": index}
        arguments = _arguments(calls, call.arguments)
        written.append(
            fill(calls.heads[0], **values) + arguments + fill(calls.tails[0] + closer, **values)
        )
    return fill(calls.opening) + fill(calls.separator or "").join(written) + fill(calls.closing)


def _arguments(calls: CallSyntax, arguments: Mapping[str, Any]) -> str:
    match calls.arguments:
        case JsonArguments():
            return _json(arguments)
        case QuotedArguments(quote):
            return _quoted(arguments, quote)
        case KeywordArguments():
            return ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        case TaggedArguments() as tags:
            return "".join(_tagged(tags, key, value) for key, value in arguments.items())


def _tagged(tags: TaggedArguments, key: str, value: object) -> str:
    is_text, kind = _json(isinstance(value, str)), max(json_types(value))
    before, after = tags.padding or ("", "")
    if not isinstance(value, str) and before.strip():
        before = after = ""
    text = value if isinstance(value, str) else _json(value)
    return (
        f"{fill(tags.open, key=key, is_text=is_text, type=kind)}{before}{text}{after}{tags.close}"
    )


def _quoted(value: object, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(_quoted(item, quote) for item in value)}]"
    if isinstance(value, Mapping):
        keys = {key: key if BARE_KEY.fullmatch(key) else _json(key) for key in value}
        return f"{{{','.join(f'{keys[key]}:{_quoted(value[key], quote)}' for key in keys)}}}"
    return _json(value)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
