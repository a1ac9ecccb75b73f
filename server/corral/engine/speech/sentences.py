"""Cutting a text into the pieces that are spoken, and sent, one at a time."""

import re
from collections.abc import Iterator

from corral.text.clauses import CLAUSE_END, CLOSERS, abbreviates

LONGEST = 200
"""A piece has at most this many characters, since cost outgrows length and other jobs wait."""
LONGEST_FIRST = 80
"""The first piece is shorter, because the listener waits for all of it."""

_SENTENCE_END = re.compile(
    rf"(?<![.!?\u2026])[.!?\u2026]++[{CLOSERS}]*+(?=\s)"
    rf"|[\u3002\uff01\uff1f\u0964\u061f]++[{CLOSERS}]*+"
    r"|\n[^\S\n]*+\n|\n(?=[^\S\n]*+(?:[-*#\u2022]|\d++[.)]\s))"
)
_PHRASE_START = re.compile(
    r" (?=(?:and|but|or|because|while|when|which|that|who|if|so|as|before|after|with|for|from) )"
)
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def pieces(text: str) -> list[str]:
    """The text's sentences, or parts of long ones, without any that has no letter or digit."""
    found: list[str] = []
    for sentence in _sentences(text):
        rest = " ".join(_CONTROLS.sub(" ", sentence).split())
        while rest:
            cut = _cut(rest, LONGEST if found else LONGEST_FIRST)
            piece, rest = rest[:cut].rstrip(), rest[cut:].lstrip()
            if any(map(str.isalnum, piece)):
                found.append(piece)
    return found


def _sentences(text: str) -> Iterator[str]:
    start = 0
    for end in (match.end() for match in _SENTENCE_END.finditer(text)):
        goes_on = text[end - 1] != "\n" and text[end + 1 : end + 2].islower()
        if not (goes_on or abbreviates(text[start:end])):
            yield text[start:end]
            start = end
    yield text[start:]


def _cut(sentence: str, most: int) -> int:
    """The last place within `most` characters where a speaker could best draw breath."""
    if len(sentence) <= most:
        return len(sentence)
    head = sentence[: most + 1]
    clauses = [m.end() for m in CLAUSE_END.finditer(head) if not abbreviates(head[: m.end()])]
    phrases = [m.start() for m in _PHRASE_START.finditer(head)]
    for places in (clauses, phrases, [head.rfind(" ")]):
        if usable := [at for at in places if most // 4 <= at <= most]:
            return usable[-1]
    return most
