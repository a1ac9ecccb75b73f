"""Reading GBNF, llama.cpp's notation for grammars."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, eq=False)
class Characters:
    ranges: tuple[tuple[int, int], ...]
    """Code points, with both ends included."""


@dataclass(frozen=True, eq=False)
class TokenLiteral:
    lark: str


@dataclass(frozen=True, eq=False)
class RuleName:
    name: str


@dataclass(frozen=True, eq=False)
class Series:
    items: list["Expression"]


@dataclass(frozen=True, eq=False)
class Alternatives:
    items: list["Expression"]


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Expression"
    least: int
    most: int | None


Expression: TypeAlias = Characters | TokenLiteral | RuleName | Series | Alternatives | Repeat

_SPACE = re.compile(r"(?:\s+|#[^\r\n]*)*+")
_HEAD = re.compile(r"([\w-]+)[ \t]*::=")
_CHARACTER = r'\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-"\\\[\]nrt]|[^\\]'
_ATOM = re.compile(
    rf'"(?P<text>(?:(?!")(?:{_CHARACTER}))*+)"|\[(?P<set>(?:(?!\])(?:{_CHARACTER}))*+)\]'
    r"|(?P<token><[^<>\s]+>|!<\[\d+\]>)|(?P<name>[\w-]++)(?![ \t]*::=)|(?P<dot>\.)|\("
)
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?")
_REPEAT = re.compile(r"[*+?]|\{\s*(\d+)\s*(,\s*(\d*)\s*)?\}")
_BAR, _CLOSE, _END = re.compile(r"\|"), re.compile(r"\)"), re.compile(r"\Z")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def parse(text: str) -> dict[str, Expression]:
    """The rules by name. Raises ValueError."""
    rules = _GbnfReader(text).rules()
    for name in ("root", *(name for body in rules.values() for name in names(body))):
        if name not in rules:
            raise ValueError(f"there is no rule named {name}")
    return rules


def parts(expression: Expression) -> list[Expression]:
    if isinstance(expression, Series | Alternatives):
        return expression.items
    return [expression.item] if isinstance(expression, Repeat) else []


def names(expression: Expression) -> Iterator[str]:
    if isinstance(expression, RuleName):
        yield expression.name
    for part in parts(expression):
        yield from names(part)


class _GbnfReader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def rules(self) -> dict[str, Expression]:
        rules = {}
        while not self._accept(_END):
            name = self._expect(_HEAD)[1]
            rules[name] = self._choice()
        return rules

    def _choice(self) -> Expression:
        options = [self._series()]
        while self._accept(_BAR):
            options.append(self._series())
        return options[0] if len(options) == 1 else Alternatives(options)

    def _series(self) -> Expression:
        items = []
        while found := self._accept(_ATOM):
            item = self._atom(found)
            while repeat := self._accept(_REPEAT):
                item = Repeat(item, *_counts(repeat))
            items.append(item)
        return items[0] if len(items) == 1 else Series(items)

    def _atom(self, found: re.Match[str]) -> Expression:
        match found.lastgroup:
            case "text":
                codes = map(_code, re.findall(_CHARACTER, found["text"]))
                return Series([Characters(((code, code),)) for code in codes])
            case "set":
                return _characters(found["set"])
            case "dot":
                return _characters("^")
            case "token":
                return TokenLiteral(found["token"].replace("!<[", "<[^"))
            case "name":
                return RuleName(found["name"])
        group = self._choice()
        self._expect(_CLOSE)
        return group

    def _accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if space := _SPACE.match(self._text, self._at):
            self._at = space.end()
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if found := self._accept(pattern):
            return found
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"line {line} is no GBNF at {self._text[self._at : self._at + 20]!r}")


def _counts(repeat: re.Match[str]) -> tuple[int, int | None]:
    if repeat[0] in _SIGNS:
        return _SIGNS[repeat[0]]
    most = repeat[3] if repeat[2] else repeat[1]
    return int(repeat[1]), int(most) if most else None


def _code(written: str) -> int:
    if len(written) > 2:
        return int(written.lstrip("\\xuU"), 16)
    return ord(_ESCAPES.get(written[1:], written[-1]))


def _characters(written: str) -> Characters:
    listed = _RANGE.findall(written.removeprefix("^"))
    ranges = sorted((_code(low), _code(high or low)) for low, high in listed)
    if written.startswith("^"):
        gaps, start = [], 0
        for low, high in ranges:
            gaps.append((start, low - 1))
            start = max(start, high + 1)
        ranges = [*gaps, (start, sys.maxunicode)]
    # Surrogates are no characters.
    below = [(low, min(high, 0xD7FF)) for low, high in ranges]
    above = [(max(low, 0xE000), min(high, sys.maxunicode)) for low, high in ranges]
    return Characters(tuple((low, high) for low, high in below + above if low <= high))
