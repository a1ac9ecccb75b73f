"""Building a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from corral.chat.wire import GAPS, PATTERNS, Wire
from corral.protocol import Grammar, Subgrammar

ANY = "/(?s:.*)/"
SPACE = r"/[ \n]{1,8}/?"
"""Bounded, or a model could spend its whole reply on it."""

_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$#&~/-]")


def quoted(text: str) -> str:
    # The lexer of Lark's strings takes no raw DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def escape_regex(text: str) -> str:
    return _REGEX_SYNTAX.sub(r"\\\g<0>", text)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


class Lark:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}
        self._subgrammars: dict[Subgrammar, int] = {}

    def grammar(self, start: str, opening: str) -> Grammar:
        lines = [f"start: {start}", *self._lines]
        return Grammar("\n".join(lines), tuple(self._subgrammars), opening)

    def declare(self) -> str:
        """A rule's name, ahead of its definition, so that the rule can refer to itself."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, expression: str, *, lazy: bool = False) -> str:
        self._lines[int(name[1:])] = f"{name}{'[lazy]' * lazy}: {expression or quoted('')}"
        return name

    def rule(self, expression: str) -> str:
        return self.define(self.declare(), expression)

    def terminal(self, expression: str) -> str:
        """One lexeme. Only terminals can be intersected (`&`) and negated (`~`)."""
        if expression not in self._terminals:
            self._terminals[expression] = name = f"T{len(self._terminals)}"
            self._lines.append(f"{name}: {expression}")
        return self._terminals[expression]

    def subgrammar(
        self, kind: Literal["json", "gbnf", "regex"], value: Any, param: str, *, strict: bool
    ) -> str:
        text = json.dumps(value, ensure_ascii=False) if kind == "json" else value
        part = Subgrammar(kind, text, param, strict)
        return f"@g{self._subgrammars.setdefault(part, len(self._subgrammars))}"

    def literal(self, text: str) -> str:
        """Special tokens stand outside lexemes, by their ids."""
        markers = self.wire.markers
        parts = enumerate(self.wire.split(text))
        return " ".join(f"<[{markers[p].token}]>" if at % 2 else quoted(p) for at, p in parts if p)

    def template(self, template: str, values: Mapping[str, str] = {}) -> str:
        """A row's string, with expressions for those of its gaps that `values` has."""
        gaps = (
            {"~": SPACE} | {gap: f"/{pattern}/" for gap, pattern in PATTERNS.items()} | {**values}
        )
        parts = enumerate(GAPS.split(template))
        return " ".join(gaps[part] if at % 2 else self.literal(part) for at, part in parts if part)

    def without(self, inside: Sequence[str], starts: Sequence[str] = ()) -> str:
        """Any text that neither holds one of `inside` nor begins with one of `starts`.

        No text can spell a literal that has a special token, so those need no excluding.
        """
        banned = [f"{ANY} {quoted(each)} {ANY}" for each in inside if self._is_text(each)]
        banned += [rf"/\s*/ {quoted(each)} {ANY}" for each in starts if self._is_text(each)]
        return self.terminal(" & ".join([ANY, *(f"~({each})" for each in banned)]))

    def up_to(self, text: str, end: str) -> str:
        """The terminal `text`, then `end`. The lexer is greedy, so it must see both as one."""
        lead = self.wire.split(end)[0]
        first = self.terminal(f"{text} {quoted(lead)}") if lead else text
        return f"{first} {self.literal(end[len(lead) :])}"

    def spaced(self, literal: str) -> str:
        """`literal`, after any white space."""
        return self.up_to(self.terminal(r"/[ \n]{0,8}/"), literal)

    def sized(self, shortest: int, longest: int | None, end: str, also: Sequence[str]) -> str:
        """Text of such a length, or one of `also`, and then the first `end`."""
        text = f"/(?s:.{{{shortest},{'' if longest is None else longest}}})/"
        if not self._is_text(end):
            return self.up_to(self.terminal(either([text, *map(quoted, also)])), end)
        # Barring `end` from the whole of a long bounded text is too much for the lexer.
        if shortest:
            text += f" & ~(/(?s:.{{0,{shortest - 1}}})/ {quoted(end)} {ANY})"
        rule, body = self.declare(), self.terminal(either([text, *map(quoted, also)]))
        return self.define(rule, f"{body} {quoted(end)}", lazy=True)

    def matching(self, pattern: str, end: str, also: Sequence[str]) -> str:
        """Text that matches, or one of `also`, and then the first `end`."""
        text = f"/{pattern}/" + f" & {self.without([end])}" * self._is_text(end)
        return self.up_to(self.terminal(either([text, *map(quoted, also)])), end)

    def _is_text(self, literal: str) -> bool:
        return len(self.wire.split(literal)) == 1
