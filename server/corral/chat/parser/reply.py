"""From a model's output, as it arrives, to reasoning, content and tool calls."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from corral.chat.parser.arguments import ArgumentReader
from corral.chat.parser.cursor import Cursor, Emit, EndOfText, Waiting
from corral.chat.tools.markup import Phrases
from corral.chat.tools.notation import CallSyntax
from corral.chat.tools.syntax import ReplySyntax

_OPENING_PIECE_CHARACTERS = 1024


@dataclass(slots=True)
class ReasoningText:
    text: str


@dataclass(slots=True)
class ContentText:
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


Part: TypeAlias = ReasoningText | ContentText | Call


def join_parts(parts: Sequence[Part]) -> list[Part]:
    """Make one part of each run of reasoning, each run of content, and each call."""
    runs: list[list[Part]] = []
    for part in parts:
        if not runs or type(runs[-1][0]) is not type(part) or (type(part) is Call and part.opens):
            runs.append([])
        runs[-1].append(part)
    for first, *rest in runs:
        first.text += "".join(part.text for part in rest)
    return [run[0] for run in runs]


class _Head(NamedTuple):
    """The start of a call that names one of the tools."""

    syntax: CallSyntax
    found: re.Match[str]


class ReplyParser:
    def __init__(self, syntax: ReplySyntax, opening: str = "") -> None:
        """`opening` is the start of the reply that the prompt already holds."""
        self.calls = 0
        """The number of calls that are complete."""
        self.in_call = False
        self.in_reasoning = False
        self._syntax = syntax
        self._markup = syntax.markup
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._held_opening = 0
        self._reading = self._reply()
        # Each step of the cursor copies what is unread, so a long opening comes a piece at a time.
        tagged, size = self._markup.tag(opening), _OPENING_PIECE_CHARACTERS
        pieces = (tagged[at : at + size] for at in range(0, len(tagged), size))
        opened = join_parts([part for piece in pieces for part in self.feed(piece)])
        # A client needs the whole of a call, even if the prompt holds its start.
        self._parts += [part for part in opened if isinstance(part, Call)]
        self._held_opening = len(self._cursor.unread)
        """How many characters of the opening are held back. They are no part of the reply."""
        if self.in_reasoning and syntax.reasoning_shown != "apart":
            self._parts.append(ContentText(opening))

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        """The parts that are certain by now. `text` has its marker tokens tagged."""
        self._cursor.unread += text
        self._cursor.ended = last
        with suppress(EndOfText):
            next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts if len(parts) < 2 else join_parts(parts)

    def _reply(self) -> Waiting[None]:
        """Each round reads one block: reasoning, content, or calls."""
        syntax, markup, cursor = self._syntax, self._markup, self._cursor
        reasoning_opens = markup.phrases(*[markup.reasoning.open] if markup.reasoning else ())
        opens = markup.phrases(*markup.calls.content_opens)
        noise = markup.phrases(*syntax.noise)
        while True:
            head = yield from self._head(syntax.call_syntaxes, reasoning_opens, opens, noise)
            text = cursor.unread.lstrip()
            if head:
                pass
            elif found := _longest(reasoning_opens, text):
                cursor.drop_through(found)
                head = yield from self._reasoning()
            elif found := _longest(opens, text):
                cursor.drop_through(found)
                head = yield from self._content()
            elif found := _longest(noise, text):
                cursor.drop_through(found)
                yield from cursor.skip("\n")
            else:
                head = yield from self._content()
            if head:
                yield from self._calls(head)

    def _reasoning(self) -> Waiting[_Head | None]:
        cursor, reasoning = self._cursor, self._markup.reasoning
        assert reasoning is not None
        inline = self._syntax.reasoning_shown != "apart"
        self.in_reasoning = True
        if inline:
            self._parts.append(ContentText(reasoning.open))
        else:
            yield from cursor.skip("\n")
        close, syntaxes = self._markup.tag(reasoning.close), self._syntax.calls_in_reasoning
        head = yield from self._text([close], syntaxes, self._emit_reasoning, trim=not inline)
        self.in_reasoning = False
        if inline:
            self._parts.append(ContentText(reasoning.close))
        if not head:
            cursor.unread = cursor.unread.lstrip().removeprefix(close)
            yield from cursor.skip("" if inline else "\n")
        self._held_opening = 0
        return head

    def _content(self) -> Waiting[_Head | None]:
        syntax, cursor, wrapper = self._syntax, self._cursor, self._markup.calls.wrapper
        ends = list(map(self._markup.tag, syntax.content_ends))
        head = yield from self._text(ends, syntax.calls_in_content, self._emit_content, trim=True)
        if not head and wrapper:
            cursor.unread = cursor.unread.lstrip().removeprefix(self._markup.tag(wrapper.close))
        return head

    def _text(
        self, ends: list[str], syntaxes: Sequence[CallSyntax], emit: Emit, *, trim: bool
    ) -> Waiting[_Head | None]:
        """Emit free text up to a call, or up to one of `ends`, which is left unread."""
        cursor = self._cursor
        leads = {self._markup.tag(lead): each for each in syntaxes for lead in each.leads}
        while (end := (yield from cursor.until([*ends, *leads], emit, trim=trim))) not in ends:
            if head := (yield from self._head(syntaxes)):
                return head
            emit((yield from cursor.take(cursor.unread.index(end) + len(end))))
        return None

    def _head(self, syntaxes: Sequence[CallSyntax], *others: Phrases) -> Waiting[_Head | None]:
        """The call that begins here, if any. Waits while a head or one of `others` is partial."""
        heads = [(each, self._markup.heads(each, each.opening)) for each in syntaxes]
        unfinished = [each.unfinished for each in (*others, *(phrases for _, phrases in heads))]
        text = yield from self._cursor.settle(unfinished)
        for syntax, phrases in heads:
            if (found := _longest(phrases, text)) and found["name"] in self._syntax.tools:
                return _Head(syntax, found)
        for syntax, phrases in heads:
            began = text.startswith(tuple(map(self._markup.tag, filter(None, syntax.leads))))
            if began and syntax.begins == "at its lead" and phrases.unfinished.match(text):
                self.in_call = not self.in_reasoning
                raise EndOfText  # The reply was cut inside a head, which is neither text nor call.
        return None

    def _calls(self, head: _Head) -> Waiting[None]:
        """Read one call, or a list of them."""
        markup, cursor, (syntax, found) = self._markup, self._cursor, head
        while True:
            cursor.drop_through(found)
            yield from self._call(syntax, found["name"])
            yield from self._accept(markup.phrases(*filter(None, syntax.closers)))
            if not syntax.is_list:
                break
            further = markup.heads(syntax, syntax.separator)
            text = yield from cursor.settle([further.unfinished])
            following = _longest(further, text)
            if not following or following["name"] not in self._syntax.tools:
                if text and further.unfinished.match(text):
                    raise EndOfText
                break
            found = following
        yield from self._accept(markup.phrases(*filter(None, [syntax.closing])))
        yield from cursor.skip()

    def _accept(self, phrases: Phrases) -> Waiting[None]:
        """Read one of the phrases if it comes next, or as much of it as came before the end."""
        text = yield from self._cursor.settle([phrases.unfinished])
        if found := _longest(phrases, text) or phrases.unfinished.match(text):
            self._cursor.drop_through(found)

    def _call(self, syntax: CallSyntax, name: str) -> Waiting[None]:
        index, call_id = self.calls, f"call_{secrets.token_hex(12)}"
        self._parts.append(Call("", index, call_id, name, opens=True))

        def emit(text: str) -> None:
            if text:
                self._parts.append(Call(text, index, call_id, name, opens=False))

        self.in_call = True
        reader = ArgumentReader(self._markup, syntax, self._cursor, emit)
        yield from reader.read(self._syntax.tools[name])
        self.calls, self.in_call, self._held_opening = self.calls + 1, False, 0

    def _emit_reasoning(self, text: str) -> None:
        if text := self._new_text(text):
            if self._syntax.reasoning_shown != "inline":
                self._parts.append(ReasoningText(text))
            if self._syntax.reasoning_shown != "apart":
                self._parts.append(ContentText(text))

    def _emit_content(self, text: str) -> None:
        if text := self._new_text(text):
            self._parts.append(ContentText(text))

    def _new_text(self, text: str) -> str:
        """The text for the client: without tags, and without what the prompt already held."""
        if self._held_opening:
            held = min(self._held_opening, len(text))
            text, self._held_opening = text[held:], self._held_opening - held
        return self._markup.untag(text)


def _longest(phrases: Phrases, text: str) -> re.Match[str] | None:
    matches = filter(None, (pattern.match(text) for pattern in phrases.whole))
    return max(matches, key=lambda found: found.end(), default=None)
