"""One model's formats, spelt with its vocabulary.

A marker that has a token of its own counts only as that token. In a model's output such a token
is tagged (`corral.text.markers.TAG`), which tells it from the same letters in ordinary tokens.
"""

import functools
import pickle
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from corral.chat.conversation import NAME_CHARACTER
from corral.chat.tools.notation import (
    GAP_PATTERNS,
    GAPS,
    SPACE_GAPS,
    CallFormat,
    CallSyntax,
    ReasoningFormat,
)
from corral.protocol import Marker
from corral.text.markers import TAG, Markers

_UNLISTED_KEY = rf'[^\s"<>=(){TAG}]+'


class Phrases(NamedTuple):
    """Regular expressions for some descriptions, in text that is still arriving."""

    whole: tuple[re.Pattern[str], ...]
    """A pattern for each description. It captures the tool's name as `name`."""
    unfinished: re.Pattern[str]
    """Matches text that could yet become one of them, or a longer one."""


def key_pattern(listed: Collection[str]) -> str:
    """Captures a listed key, whatever it is made of, or else a plain one."""
    literal = map(re.escape, sorted(listed, key=len, reverse=True))
    return f"(?P<key>{'|'.join([*literal, _UNLISTED_KEY])})"


def crossed_heads(syntax: CallSyntax) -> tuple[list[str], list[str]]:
    """What may precede a tool's name in a head, and what may follow it."""
    parts = [head.partition("$name") for head in syntax.heads]
    return list(dict.fromkeys(p[0] for p in parts)), list(dict.fromkeys(p[2] for p in parts))


class Markup:
    def __init__(
        self, calls: CallFormat, reasoning: ReasoningFormat | None, markers: Mapping[str, Marker]
    ) -> None:
        self.calls = calls
        self.reasoning = reasoning
        written = repr((calls, reasoning))
        self.markers = {text: marker for text, marker in markers.items() if text in written}
        """The vocabulary's markers that these formats use."""
        self.split = functools.lru_cache(4096)(Markers(self.markers).split)
        """Splits a literal into text and, at the odd places, markers."""
        self.phrases = functools.cache(self._phrases)
        self.heads = functools.cache(self._heads)

    def __reduce__(self) -> tuple[object, ...]:
        """Every rendered chat is pickled with its markup, which is slow to build afresh."""
        return _unpickled, (pickle.dumps((self.calls, self.reasoning, self.markers)),)

    def tag(self, literal: str) -> str:
        parts = self.split(literal)
        return "".join(TAG + part if at % 2 else part for at, part in enumerate(parts))

    def untag(self, text: str) -> str:
        """Drop the control tokens that turn up out of place, and turn other markers into text."""
        if TAG in text:
            for spelt, marker in self.markers.items():
                text = text.replace(TAG + spelt, "" if marker.control else spelt)
        return text

    def is_text(self, description: str) -> bool:
        """Whether the description has no marker that is a token of its own."""
        return len(self.split(description)) == 1

    def begins_with_control(self, literal: str) -> bool:
        """Whether the literal begins with a control token, which no model writes as a mere word."""
        before, *rest = self.split(literal)
        return not before and bool(rest) and self.markers[rest[0]].control

    def pattern(self, description: str, keys: Collection[str] = ()) -> str:
        """A regular expression that captures the description's `$name`, `$key` and `$is_text`."""
        gaps = dict.fromkeys(SPACE_GAPS, r"\s*") | GAP_PATTERNS
        gaps |= {"$key": key_pattern(keys), "$name": f"(?P<name>{NAME_CHARACTER}+)"}
        if "$key" in description:
            gaps |= {gap: f"(?P<kind>{gaps[gap]})" for gap in ("$is_text", "$type")}
        pieces = []
        for at, part in enumerate(GAPS.split(_trimmed(description))):
            pieces.append(gaps[part] if at % 2 else re.escape(self.tag(part)))
            if part == "$name":
                gaps[part] = "(?P=name)"
        return "".join(pieces)

    def _heads(self, syntax: CallSyntax, before: str) -> Phrases:
        """Every head of a call that follows `before`."""
        prefixes, suffixes = crossed_heads(syntax)
        return self._phrases(*(f"{before}{a}$name{b}" for a in prefixes for b in suffixes))

    def _phrases(self, *descriptions: str) -> Phrases:
        starts = "|".join("".join(self._possible_starts(each)) for each in descriptions)
        whole = tuple(re.compile(self.pattern(each)) for each in descriptions)
        return Phrases(whole, re.compile(rf"(?:{starts})\Z" if descriptions else "(?!)"))

    def _possible_starts(self, description: str) -> Iterator[str]:
        """The pieces of a pattern that matches the description cut off anywhere before its end."""
        parts = GAPS.split(_trimmed(description))
        parts[::2] = map(self.tag, parts[::2])
        parts[-1] = parts[-1][:-1]
        for at, part in enumerate(parts):
            if at % 2:
                yield r"\s*" if part in SPACE_GAPS else f"{NAME_CHARACTER}{{0,256}}"
            else:
                yield from (rf"(?:{re.escape(character)}|\Z)" for character in part)


def _trimmed(description: str) -> str:
    """The cursor skips white space before whatever it reads, so no pattern needs any at an end."""
    return description.strip("~^ ").lstrip("\n")


@functools.lru_cache(256)
def _unpickled(arguments: bytes) -> Markup:
    return Markup(*pickle.loads(arguments))
