"""Anthropic's system prompt and turns, as the messages of a conversation."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, starmap
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from corral.api.anthropic.content import (
    AnyBlock,
    CompactionBlock,
    OtherBlock,
    Parts,
    SilentBlock,
    Texts,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
)
from corral.api.core import Body, Unsupported
from corral.api.core.packed_reasoning import unpack_reasoning
from corral.api.core.requests.parts import (
    Parsed,
    Unreadable,
    Warn,
    as_text,
    earlier_call,
    messages_from,
    without_blobs,
)
from corral.chat.conversation import Message, Role, ToolCall
from corral.protocol.values import Effort

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line, and changes it in every request."""


class _Turn(Body):
    content: str | list[AnyBlock] = ""

    @property
    def blocks(self) -> list[AnyBlock]:
        return [] if isinstance(self.content, str) else self.content


class SpokenTurn(_Turn):
    role: Literal["user", "assistant"]


class EffortConfig(Body):
    unsupported: ClassVar[Unsupported] = {"format": (), "task_budget": ()}

    effort: Effort | None = None


class SystemTurn(_Turn):
    role: Literal["system"]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()


Turn: TypeAlias = Annotated[SpokenTurn | SystemTurn, Field(discriminator="role")]


def messages_of(system: Texts, turns: Sequence[Turn], warn: Warn) -> list[Message]:
    history: list[Parsed] = []
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for at, turn in enumerate(turns):
        if turn.role == "system" and turn.clear_at != "never" and at < last_user:
            continue
        for block in turn.blocks:
            if isinstance(block, CompactionBlock) and block.content:
                history = [Parsed.of("user", [f"[Summary of the conversation]\n{block.content}"])]
        history += _messages_in(turn, f"messages[{at}].content")
    instructions = system if isinstance(system, str) else "\n".join(each.text for each in system)
    messages = [Message("system", instructions), *messages_from(history, warn)]
    cleaned = map(_without_header, messages)
    return [each for each in cleaned if each.content or each.role != "system"]


def tool_changes(turns: Sequence[Turn]) -> Iterator[ToolChangeBlock | ToolReferenceBlock]:
    for block in (block for turn in turns for block in turn.blocks):
        inside: Sequence[object] = [block]
        if isinstance(block, ToolResultBlock) and not isinstance(block.content, str):
            inside = block.content
        elif isinstance(block, CompactionBlock):
            inside = block.tool_changes
        elif isinstance(block, OtherBlock):  # It may be a result of Anthropic's tool search.
            inside = _found_tools(block)
        yield from (e for e in inside if isinstance(e, ToolChangeBlock | ToolReferenceBlock))


def _found_tools(block: OtherBlock) -> list[ToolReferenceBlock]:
    match block.fields:
        case {"content": {"tool_references": list(found)}}:
            names = (each.get("tool_name") for each in found if isinstance(each, dict))
            given = ({"type": "tool_reference", "name": str(name)} for name in names)
            return list(map(ToolReferenceBlock.model_validate, given))
    return []


def _messages_in(turn: Turn, param: str) -> Iterator[Parsed]:
    """Each tool result is a message of its own, so one inside a reply splits that reply."""
    if not turn.blocks:
        yield Parsed.of(turn.role, [turn.content] if isinstance(turn.content, str) else [])
    placed = [(block, f"{param}[{at}]") for at, block in enumerate(turn.blocks)]
    placed = [each for each in placed if not isinstance(each[0], CompactionBlock)]
    if turn.role == "user":  # Results come straight after their calls.
        placed.sort(key=lambda each: not _is_result(each))
    for are_results, run in groupby(placed, key=_is_result):
        blocks = list(run)
        yield from starmap(_result, blocks) if are_results else [_message(turn.role, blocks)]


def _is_result(placed: tuple[AnyBlock, str]) -> bool:
    return placed[0].type.endswith("tool_result")


def _result(block: AnyBlock, param: str) -> Parsed:
    if isinstance(block, ToolResultBlock):
        return Parsed.of("tool", block.parts(param), call_id=block.tool_use_id)
    assert isinstance(block, OtherBlock)
    result = as_text(without_blobs(block.fields.get("content", "")))
    return Parsed.of("tool", [result], call_id=str(block.fields.get("tool_use_id")))


def _message(role: Role, placed: Iterable[tuple[AnyBlock, str]]) -> Parsed:
    parts: Parts = []
    reasoning: list[str] = []
    calls: list[ToolCall] = []
    for block, param in placed:
        match block:
            case ToolUseBlock() if role == "assistant":
                calls.append(earlier_call(block.id, block.name, block.input))
            case ToolUseBlock():
                parts.append(Unreadable.of(f"A {role}'s {block.type}", param))
            case ThinkingBlock():
                reasoning.append(block.thinking or unpack_reasoning(block.signature))
            case SilentBlock() | CompactionBlock():
                pass
            case _:
                parts += block.parts(param)
    return Parsed.of(role, parts, reasoning="\n".join(reasoning), calls=calls)


def _without_header(message: Message) -> Message:
    if message.role != "system" or message.media:
        return message
    return replace(message, content=_BILLING_HEADER.sub("", message.content))
