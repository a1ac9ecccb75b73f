"""A conversation, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal["system", "developer", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    continue_last: bool = False
    """The reply goes on from the end of the last message, and opens no turn of its own."""
    add_generation_prompt: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """More JSON values for the template, such as `enable_thinking`."""
