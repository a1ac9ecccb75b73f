"""From a model's output, as it arrives, to reasoning, words and tool calls."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from corral.chat.argument_reader import ArgumentReader
from corral.chat.cursor import Cursor, EndOfText, Waiting
from corral.chat.schemas import Node
from corral.chat.wire import Wire


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class Words:
    text: str


@dataclass(slots=True)
class Call:
    """A tool call, or as much of it as is new."""

    text: str
    """The arguments, as JSON."""
    index: int
    id: str
    name: str
    opens: bool
    """Whether this is the call's first part."""


Part: TypeAlias = Thought | Words | Call


def join_parts(parts: Sequence[Part]) -> list[Part]:
    """Make one part of each run of reasoning, each run of words, and each call."""
    runs: list[list[Part]] = []
    for part in parts:
        if not runs or type(runs[-1][0]) is not type(part) or (type(part) is Call and part.opens):
            runs.append([])
        runs[-1].append(part)
    for first, *rest in runs:
        first.text += "".join(part.text for part in rest)
    return [run[0] for run in runs]


@dataclass(frozen=True)
class Syntax:
    """What one request's reply may hold. The parser and the grammar both follow it."""

    wire: Wire
    tools: Mapping[str, Node]
    """The parameters of each tool that may be called."""
    may_think: bool = True
    has_format: bool = False
    """Whether the answer is held to a format. A call then cannot begin inside it."""
    reasoning_shown: Literal["apart", "inline", "both"] = "apart"

    @cached_property
    def heads(self) -> list[str]:
        # A call that is bare JSON could not be told from an answer that is.
        heads = self.wire.calls.heads
        return [h for h in heads if not (self.has_format and self.wire.trigger(h).startswith("{"))]

    @cached_property
    def triggers(self) -> list[str]:
        return list(dict.fromkeys(map(self.wire.trigger, self.heads)))

    @property
    def anchored(self) -> bool:
        return self.has_format or self.wire.calls.anchored

    def call_patterns(self, before: str) -> list[re.Pattern[str]]:
        return [re.compile(self.wire.pattern(before + h, self.tools)) for h in self.heads]


class ReplyParser:
    def __init__(self, syntax: Syntax, opening: str = "") -> None:
        """`opening` is the start of the reply that the prompt already holds."""
        self.calls = 0
        """How many are complete."""
        self.in_call = False
        self.thinking = False
        self._syntax = syntax
        self._wire = syntax.wire
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._not_ours = 0
        self._reading = self._reply()
        opened = self.feed(self._wire.tag(opening))
        self._parts += [part for part in opened if isinstance(part, Call)]  # Half a call is no use.
        self._not_ours = len(self._cursor.unread)
        """Text of the opening that is held back, and must not come out as part of the reply."""
        if self.thinking and syntax.reasoning_shown != "apart":
            self._parts.append(Words(opening))

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        """`text` has its marker tokens tagged."""
        self._cursor.unread += text
        self._cursor.ended = last
        with suppress(EndOfText):
            next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts if len(parts) < 2 else join_parts(parts)

    def _reply(self) -> Waiting[None]:
        cursor, wire, syntax = self._cursor, self._wire, self._syntax
        thinks = [wire.tag(wire.reasoning.open)] if wire.reasoning and syntax.may_think else []
        triggers = list(map(wire.tag, syntax.triggers)) if syntax.tools else []
        wrapper = wire.calls.wrapper
        opens = list(map(wire.tag, wrapper.opens)) if wrapper else []
        ends = [] if syntax.anchored else list(triggers)
        if wrapper and not syntax.has_format:
            ends.append(wire.tag(wrapper.close))
        while True:
            if (yield from cursor.accept(thinks)):
                yield from self._reasoning()
            if (yield from cursor.peek(triggers)):
                break
            yield from cursor.accept(opens)
            end = yield from cursor.until(ends, self._say, trim=not syntax.has_format)
            if end in triggers:
                break
            cursor.drop(end)
        yield from self._calls()

    def _reasoning(self) -> Waiting[None]:
        cursor, reasoning = self._cursor, self._wire.reasoning
        assert reasoning is not None
        inline = self._syntax.reasoning_shown != "apart"
        self.thinking = True
        if inline:
            self._parts.append(Words(reasoning.open))
        else:
            yield from cursor.skip("\n")
        close = self._wire.tag(reasoning.close)
        cursor.drop((yield from cursor.until([close], self._think, trim=not inline)))
        self.thinking = False
        if inline:
            self._parts.append(Words(reasoning.close))
        else:
            yield from cursor.skip("\n")
        self._not_ours = 0

    def _calls(self) -> Waiting[None]:
        syntax, calls = self._syntax, self._wire.calls
        heads = syntax.call_patterns(calls.opening)
        while True:
            self.in_call = not self.calls
            name = (yield from self._cursor.match(*heads))[1]
            self.in_call = True
            yield from self._call(name)
            self.calls, self.in_call = self.calls + 1, False
            if calls.separator is None:
                return
            heads = syntax.call_patterns(calls.separator)

    def _call(self, name: str) -> Waiting[None]:
        index, call_id = self.calls, f"call_{secrets.token_hex(12)}"
        self._parts.append(Call("", index, call_id, name, opens=True))

        def emit(text: str) -> None:
            if text:
                self._parts.append(Call(text, index, call_id, name, opens=False))

        yield from ArgumentReader(self._wire, self._cursor, emit).read(self._syntax.tools[name])

    def _think(self, text: str) -> None:
        if text := self._ours(text):
            if self._syntax.reasoning_shown != "inline":
                self._parts.append(Thought(text))
            if self._syntax.reasoning_shown != "apart":
                self._parts.append(Words(text))

    def _say(self, text: str) -> None:
        if text := self._ours(text):
            self._parts.append(Words(text))

    def _ours(self, text: str) -> str:
        if self._not_ours:
            text, self._not_ours = text[self._not_ours :], max(0, self._not_ours - len(text))
        return self._wire.untag(text)
