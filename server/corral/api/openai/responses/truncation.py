"""`truncation: "auto"`."""

from dataclasses import replace
from math import ceil

from corral.chat.conversation import Conversation


def shortened(conversation: Conversation) -> Conversation | None:
    """Without the oldest quarter of its turns. Instructions and the last turn always stay."""
    messages = conversation.messages
    later_turns = [at for at, message in enumerate(messages) if message.role == "user"][1:]
    if not later_turns:
        return None
    cut = later_turns[ceil(len(later_turns) / 4) - 1]
    instructions = [m for m in messages[:cut] if m.role in ("system", "developer")]
    return replace(conversation, messages=[*instructions, *messages[cut:]])
