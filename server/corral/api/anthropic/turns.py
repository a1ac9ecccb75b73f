"""Anthropic's system prompt and turns, as the messages of a conversation."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import Field

from corral.api.anthropic.content import (
    AssistantBlock,
    Parts,
    TextBlock,
    Texts,
    ThinkingBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserBlock,
    text_of,
)
from corral.api.anthropic.signatures import hidden_in
from corral.api.http import Body, Unsupported
from corral.chat.conversation import Effort, Message, ToolCall

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line, and changes it in every request."""


class UserTurn(Body):
    role: Literal["user"]
    content: str | list[UserBlock]

    @property
    def results(self) -> list[ToolResultBlock]:
        blocks = [] if isinstance(self.content, str) else self.content
        return [block for block in blocks if isinstance(block, ToolResultBlock)]

    def messages(self, param: str) -> list[Message]:
        if isinstance(self.content, str):
            return [Message("user", self.content)]
        results: list[Message] = []
        said: Parts = []
        for at, block in enumerate(self.content):
            parts = block.parts(f"{param}.content[{at}]")
            if isinstance(block, ToolResultBlock):
                results.append(Message.of("tool", parts, call_id=block.tool_use_id))
            else:
                said += parts
        return results if results and not said else [*results, Message.of("user", said)]


class AssistantTurn(Body):
    role: Literal["assistant"]
    content: str | list[AssistantBlock]

    def messages(self, _param: str) -> list[Message]:
        if isinstance(blocks := self.content, str):
            return [Message("assistant", blocks)]
        words = text_of(block for block in blocks if isinstance(block, TextBlock))
        reasoning = "\n".join(
            block.thinking or hidden_in(block.signature)
            for block in blocks
            if isinstance(block, ThinkingBlock)
        )
        calls = [ToolCall(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUseBlock)]
        return [Message("assistant", words, reasoning=reasoning, calls=calls)]


class EffortConfig(Body):
    unsupported: ClassVar[Unsupported] = {"format": (), "task_budget": ()}

    effort: Effort | None = None


class SystemTurn(Body):
    role: Literal["system"]
    content: Texts = ""
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: EffortConfig = EffortConfig()

    def messages(self, _param: str) -> list[Message]:
        return _instructions(self.content)


Turn: TypeAlias = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]


def messages_of(system: Texts, turns: Sequence[Turn]) -> Iterator[Message]:
    yield from _instructions(system)
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for at, turn in enumerate(turns):
        if not (turn.role == "system" and turn.clear_at != "never" and at < last_user):
            yield from turn.messages(f"messages[{at}]")


def _instructions(content: Texts) -> list[Message]:
    text = _BILLING_HEADER.sub("", text_of(content))
    return [Message("system", text)] if text else []
