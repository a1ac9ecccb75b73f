"""The terms in which `formats.py` describes how a model writes reasoning and tool calls.

The strings of a description are literal text, except for these gaps:

    ~         optional white space, which a template writes as a newline
    ^         optional white space, which a template leaves out
    ", " ": " the space after a comma or a colon is optional white space too
    $name     the tool's name            $key       an argument's name
    $id       the call's id              $index     its number in the reply
    $type     a word, such as `json`     $is_text   `true` or `false`
"""

import re
from dataclasses import dataclass
from string import Template
from typing import Literal, TypeAlias

from corral.chat.conversation import ToolCall

GAPS = re.compile(r"(~|\^|(?<=[,:]) |\$name|\$id|\$index|\$key|\$type|\$is_text)")
"""Splits a description into literals and, at the odd places, the gaps between them."""
SPACE_GAPS = ("~", "^", " ")
BARE_CHARACTER = r"""[^\s\x00-\x1f{}\[\](),:"'<=\\]"""
"""A character of a key that has no quotes, such as `src/a.py` or `@type`."""
BARE_KEY = re.compile(f"{BARE_CHARACTER}+")
GAP_PATTERNS = {
    "$id": "[a-zA-Z0-9]{9}",
    "$index": "[0-9]{1,4}",
    "$type": "[a-z]{1,16}",
    "$is_text": "(?:true|false)",
}


def fill(description: str, **values: object) -> str:
    """The text as a chat template would write it."""
    return Template(description.replace("~", "\n").replace("^", "")).substitute(values)


def lead(description: str) -> str:
    """The literal text before the first gap."""
    return GAPS.split(description)[0]


@dataclass(frozen=True)
class ReasoningFormat:
    open: str
    close: str


@dataclass(frozen=True)
class ContentWrapper:
    """What is written around the content that is meant for the user."""

    opens: tuple[str, ...]
    close: str
    required: bool = True
    """Whether the model never writes content outside it."""


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""


@dataclass(frozen=True)
class QuotedArguments:
    """The arguments are one object, with bare keys and unescaped text between quotes."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags: text as it is, and any other value as JSON."""

    open: str
    close: str
    padding: tuple[str, str] | None = None
    """What the model may put before and after a text. It is no part of the text."""


@dataclass(frozen=True)
class KeywordArguments:
    """The arguments are Python's `key=value`, where a value may also be JSON."""


ArgumentSyntax: TypeAlias = JsonArguments | QuotedArguments | TaggedArguments | KeywordArguments


@dataclass(frozen=True)
class CallSyntax:
    """A call is a head, the arguments, a tail and perhaps a closer.

    Where there is an `opening` or a `closing`, the calls are a list between the two. Of several
    heads, tails or closers, the first is the one that the template writes. What precedes `$name`
    in one head may go with what follows it in another.
    """

    heads: tuple[str, ...]
    arguments: ArgumentSyntax = JsonArguments()
    tails: tuple[str, ...] = ("",)
    closers: tuple[str, ...] = ()
    """Models often leave these out, and the call is whole without one."""
    opening: str = ""
    separator: str | None = "~"
    """None if a reply holds one call at most."""
    closing: str = ""
    begins: Literal["at its lead", "at its name", "before content"] = "at its lead"
    """When text becomes a call. A lead such as `<tool_call>` is enough wherever it stands. Text
    that could be ordinary content must go on to name a tool, and may have to begin the reply."""

    @property
    def is_list(self) -> bool:
        return bool(self.opening or self.closing) and self.separator is not None

    @property
    def leads(self) -> list[str]:
        return list(dict.fromkeys(lead(self.opening + head) for head in self.heads))


@dataclass(frozen=True)
class CallFormat:
    """How one family of models calls tools."""

    name: str
    written: CallSyntax
    """How the family's template writes a call."""
    variants: tuple[CallSyntax, ...] = ()
    """What its models are reported to write in place of that."""
    wrapper: ContentWrapper | None = None
    noise: tuple[str, ...] = ()
    """Meaningless text that its models may write between the blocks of a reply."""
    history_id: str = "$id"
    """What the template wants as the id of an earlier call."""
    hint: str | None = None
    """A text that identifies the format in a template which has no calls or markers of it."""

    @property
    def wraps_all_content(self) -> bool:
        return bool(self.wrapper and self.wrapper.required)

    @property
    def content_opens(self) -> tuple[str, ...]:
        return self.wrapper.opens if self.wrapper else ()

    def in_history(self, call: ToolCall, number: int) -> ToolCall:
        """A conversation's call, with an id that the template takes."""
        call_id = fill(self.history_id, id=f"call{number:05}", name=call.name, index=number)
        return ToolCall(call_id, call.name, call.arguments)
