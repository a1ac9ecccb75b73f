"""Copies of a conversation's texts that a template cannot turn into markers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from corral.chat.conversation import Message, Tool, ToolCall
from corral.protocol import Media
from corral.text.markers import Markers, media_place

_MENTION = re.compile(r"""[`'" ]</[^>]+>[`'" .,]""")


class Escaper:
    def __init__(self, markers: Markers, reply_markers: Markers, *, with_seals: bool) -> None:
        self.media: list[Media] = []
        """The media of the messages so far. Each has a placeholder in its text."""
        self.met_open_edge = False
        """Whether a template could complete a marker across the edge of a text so far."""
        self._markers, self._reply_markers, self._with_seals = markers, reply_markers, with_seals

    def message(self, message: Message) -> Message:
        escape = self._reply if message.role == "assistant" else self._text
        content, start = [], 0
        for place, each in message.media:
            content += [escape(message.content[start:place]), media_place(len(self.media))]
            self.media.append(each)
            start = place
        return Message(
            message.role,
            "".join(content) + escape(message.content[start:]),
            self.value(message.name),
            self.value(message.reasoning),
            [ToolCall(c.id, self.value(c.name), self.value(c.arguments)) for c in message.calls],
            message.call_id,
        )

    def tool(self, tool: Tool) -> Tool:
        name, description, schema = map(self.value, (tool.name, tool.description, tool.parameters))
        return replace(tool, name=name, description=description, parameters=schema)

    def value(self, value: Any) -> Any:
        """An escaped copy of any JSON value. It is a copy because templates may change it."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return value

    def _text(self, text: str) -> str:
        return self._edges(self._markers.escape(text))

    def _reply(self, text: str) -> str:
        """A template may cut a reply at the markers that it keeps, and join what is left."""
        parts = self._markers.split(self._reply_markers.escape(text))
        for at in range(1, len(parts), 2):
            # A reply that speaks of `</think>` has no reasoning before that tag.
            if _MENTION.match(parts[at - 1][-1:] + parts[at] + parts[at + 1][:1]):
                parts[at] = self._markers.escape(parts[at])
        return "".join(part if at % 2 else self._edges(part) for at, part in enumerate(parts))

    def _edges(self, text: str) -> str:
        sealed = self._markers.seal(text)
        self.met_open_edge |= sealed != text
        return sealed if self._with_seals else text
