"""A generation's parts as output items, and the events that tell of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

from corral.api.core.logprobs import Logprobs, token_logprobs
from corral.api.core.packed_reasoning import pack_reasoning
from corral.api.openai.responses.forms import Object
from corral.api.openai.responses.items import new_id
from corral.api.openai.responses.tools import Offer
from corral.chat.parser.reply import Call, ContentText, Part, ReasoningText
from corral.chat.tools.freeform import FreeformText
from corral.protocol.reports import ScoredToken
from corral.service import Update

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class _OpenItem(ABC):
    """The item that is being written."""

    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self._id = new_id(self.id_prefix)
        self._index = index
        self._pieces: list[str] = []

    def item(self, status: ItemStatus) -> Object:
        begun = status != "in_progress"
        return {"id": self._id, "status": status, **self._fields(self._text if begun else None)}

    def opening(self) -> list[Object]:
        return []

    @abstractmethod
    def add(self, text: str) -> Object: ...

    @abstractmethod
    def closing(self) -> list[Object]: ...

    @abstractmethod
    def _fields(self, text: str | None) -> Object: ...

    @property
    def _text(self) -> str:
        return "".join(self._pieces)

    def _event(self, kind: str, **fields: object) -> Object:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}


class _Message(_OpenItem):
    id_prefix = "msg"

    def __init__(self, index: int, unplaced: list[ScoredToken]) -> None:
        """`unplaced` is shared with `Output`, and each delta takes its logprobs out of it."""
        super().__init__(index)
        self._unplaced = unplaced
        self._logprobs: Logprobs = []

    def opening(self) -> list[Object]:
        part = {**self._part(""), "logprobs": []}
        return [self._event("content_part.added", content_index=0, part=part)]

    def add(self, text: str) -> Object:
        logprobs = []
        if self._unplaced:
            # Tokens before a message's first text are markers, such as the end of reasoning.
            own = self._unplaced if self._pieces else _spelling(text, self._unplaced)
            logprobs = token_logprobs(own)
            self._logprobs += logprobs
            self._unplaced.clear()
        self._pieces.append(text)
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def closing(self) -> list[Object]:
        text = self._text
        return [
            self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs),
            self._event("content_part.done", content_index=0, part=self._part(text)),
        ]

    def _fields(self, text: str | None) -> Object:
        content = [] if text is None else [self._part(text)]
        return {"type": "message", "role": "assistant", "content": content}

    def _part(self, text: str) -> Object:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs}


def _spelling(text: str, scored: list[ScoredToken]) -> list[ScoredToken]:
    """The fewest tokens from the end of `scored` that spell the text."""
    start, missing = len(scored), len(text.encode())
    while start and missing > 0:
        start -= 1
        missing -= len(scored[start].piece)
    return scored[start:]


class _Reasoning(_OpenItem):
    id_prefix = "rs"

    def __init__(self, index: int, summarized: bool, packed: bool) -> None:
        super().__init__(index)
        self._summarized = summarized
        self._packed = packed

    def opening(self) -> list[Object]:
        part = {"type": "reasoning_text", "text": ""}
        return [self._event("content_part.added", content_index=0, part=part)]

    def add(self, text: str) -> Object:
        self._pieces.append(text)
        return self._event("reasoning_text.delta", content_index=0, delta=text)

    def closing(self) -> list[Object]:
        text = self._text
        fields = self._fields(text)
        events = [
            self._event("reasoning_text.done", content_index=0, text=text),
            self._event("content_part.done", content_index=0, part=fields["content"][0]),
        ]
        for part in fields["summary"]:
            events += [
                self._event(f"reasoning_summary_{kind}", summary_index=0, **detail)
                for kind, detail in (
                    ("part.added", {"part": {**part, "text": ""}}),
                    ("text.delta", {"delta": text}),
                    ("text.done", {"text": text}),
                    ("part.done", {"part": part}),
                )
            ]
        return events

    def _fields(self, text: str | None) -> Object:
        fields: Object = {"type": "reasoning", "summary": [], "content": []}
        if text is not None:
            fields["content"] = [{"type": "reasoning_text", "text": text}]
            if self._summarized:
                fields["summary"] = [{"type": "summary_text", "text": text}]
            if self._packed:
                fields["encrypted_content"] = pack_reasoning(text)
        return fields


class _FunctionCall(_OpenItem):
    id_prefix = "fc"
    kind, field = "function_call", "arguments"

    def __init__(self, index: int, call_id: str, offer: Offer) -> None:
        super().__init__(index)
        self._names = {"call_id": call_id, "name": offer.name}
        if offer.namespace:
            self._names["namespace"] = offer.namespace

    def add(self, text: str) -> Object:
        self._pieces.append(text)
        return self._event(f"{self.kind}_{self.field}.delta", delta=text)

    def closing(self) -> list[Object]:
        whole = {"name": self._names["name"], self.field: self._text}
        return [self._event(f"{self.kind}_{self.field}.done", **whole)]

    def _fields(self, text: str | None) -> Object:
        return {"type": self.kind, **self._names, self.field: text or ""}


class _CustomCall(_FunctionCall):
    id_prefix = "ctc"
    kind, field = "custom_tool_call", "input"

    def __init__(self, index: int, call_id: str, offer: Offer) -> None:
        super().__init__(index, call_id, offer)
        self._freeform = FreeformText()

    def add(self, text: str) -> Object:
        return super().add(self._freeform.feed(text))


class Output:
    """One item is open at a time. Each method returns the events that it causes."""

    def __init__(self, *, summarized: bool, packed: bool) -> None:
        self.items: list[Object] = []
        self.offers: Mapping[str, Offer] = {}
        """The tools that the model may call. They are set once the conversation is known."""
        self._summarized = summarized
        self._packed = packed
        self._current: _OpenItem | None = None
        self._writing: type[Part] | None = None
        self._unplaced: list[ScoredToken] = []
        """Tokens whose text the parser still holds back, so that their item is not yet known."""

    def add(self, update: Update) -> list[Object]:
        events: list[Object] = []
        self._unplaced += update.scored
        for part in update.parts:
            if type(part) is not self._writing or (type(part) is Call and part.opens):
                events += self.close("completed") + self._open(part)
            assert self._current is not None
            if (event := self._current.add(part.text))["delta"]:
                events.append(event)
        if update.parts:
            self._unplaced.clear()
        if update.finish == "eos" and self._writing in (None, ReasoningText):
            # Clients look for a message in a completed response, even if the model said nothing.
            events += self.close("completed") + self._open(ContentText(""))
        return events

    def close(self, status: ItemStatus) -> list[Object]:
        current, self._current = self._current, None
        if current is None:
            return []
        item = current.item(status)
        events = [*current.closing(), self._item_event("done", item)]
        self.items.append(item)
        return events

    def _open(self, part: Part) -> list[Object]:
        index = len(self.items)
        if isinstance(part, Call):
            offer = self.offers[part.name]
            self._current = (_CustomCall if offer.freeform else _FunctionCall)(
                index, part.id, offer
            )
        elif isinstance(part, ReasoningText):
            self._current = _Reasoning(index, self._summarized, self._packed)
        else:
            self._current = _Message(index, self._unplaced)
        self._writing = type(part)
        return [
            self._item_event("added", self._current.item("in_progress")),
            *self._current.opening(),
        ]

    def _item_event(self, stage: str, item: Object) -> Object:
        index = len(self.items)
        return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}
