"""Building a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import GAP_PATTERNS, GAPS, SPACE_GAPS

ANY = "/(?s:.*)/"
REST = r"(~/[^\s\S]/)"
"""Any bytes at all. A banned pattern ends in this, because llguidance then sees at once that a text
is ruled out. With `ANY` it has to search, which can use up its lexer's fuel."""
SPACE = r"/[ \t\n]{1,16}/?"
"""White space is bounded, or a model could spend its whole reply on it."""
ANY_SPACE = r"/[\s\x1c-\x1f]*/"
"""All that the parser skips as white space."""

_GAPS = dict.fromkeys(SPACE_GAPS, SPACE) | {gap: f"/{p}/" for gap, p in GAP_PATTERNS.items()}
FLAG_BITS = 48
"""The bits of a rule's 64-bit parameter that each stand for a member. The rest are a counter."""
_COUNTER = f"[{FLAG_BITS}:64]"


class Subgrammar(NamedTuple):
    kind: Literal["json", "gbnf", "regex"]
    text: str
    param: str
    """The request field to blame."""
    strict: bool
    """If false, whatever cannot be enforced is left out."""


class UncheckedGrammar(NamedTuple):
    lark: str
    """`@g0` in it is the first of the parts."""
    parts: tuple[Subgrammar, ...]
    param: str
    warnings: tuple[str, ...]


class Member(NamedTuple):
    """One of the things in a list that may come in any order."""

    expression: str
    required: bool
    repeats: bool = False


def quoted(text: str) -> str:
    # The lexer of Lark's strings takes no raw DEL.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(option or quoted('') for option in options))})"


class LarkBuilder:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self.warnings: dict[str, None] = {}
        """What the grammar does not enforce, in sentences for the client."""
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[Subgrammar, int] = {}

    def finish(self, start: str, param: str) -> UncheckedGrammar:
        text = "\n".join([f"start: {start}", *self._lines])
        return UncheckedGrammar(text, tuple(self._subgrammars), param, tuple(self.warnings))

    def declare(self) -> str:
        """A rule's name, ahead of its definition, so that the rule can refer to itself."""
        self._lines.append("")
        return f"r{len(self._lines) - 1}"

    def define(self, name: str, expression: str, attribute: str = "") -> str:
        self._lines[int(name[1:])] = f"{name}{attribute}: {expression.strip() or quoted('')}"
        return name

    def rule(self, expression: str, attribute: str = "") -> str:
        if (attribute, expression) not in self._names:
            self._names[attribute, expression] = self.define(self.declare(), expression, attribute)
        return self._names[attribute, expression]

    def terminal(self, expression: str) -> str:
        """One lexeme. Only terminals can be intersected (`&`) and negated (`~`)."""
        if ("terminal", expression) not in self._names:
            self._names["terminal", expression] = name = f"T{len(self._lines)}"
            self._lines.append(f"{name}: {expression}")
        return self._names["terminal", expression]

    def subgrammar(
        self, kind: Literal["json", "gbnf", "regex"], value: Any, param: str, *, strict: bool
    ) -> str:
        text = json.dumps(value, ensure_ascii=False) if kind == "json" else value
        part = Subgrammar(kind, text, param, strict)
        return f"@g{self._subgrammars.setdefault(part, len(self._subgrammars))}"

    def phrase(self, description: str, values: Mapping[str, str] = {}) -> str:
        """A description from `notation.py`, with terminals for those of its gaps in `values`.

        All the text between two markers is one lexeme. The lexer is greedy and never goes back,
        so it would lose a boundary inside that text to any longer lexeme that began alike.
        """
        atoms: list[str] = []
        for at, part in enumerate(GAPS.split(description)):
            atoms += [values.get(part) or _GAPS[part]] if at % 2 else self._atoms(part)
        return self._lexemes(atoms)

    def up_to(self, text: str, end: str) -> str:
        """The terminal `text`, then the literal `end`."""
        return self._lexemes([text, *self._atoms(end)])

    def starting_with(self, description: str, values: Mapping[str, str] = {}) -> list[str]:
        """For `without`: all text that the parser would take to begin with the description."""
        if not self.markup.is_text(description):
            return []
        spaces = dict.fromkeys(SPACE_GAPS, ANY_SPACE)
        return [f"{ANY_SPACE} {self.phrase(description, {**spaces, **values})} {REST}"]

    def containing(self, literal: str) -> list[str]:
        """For `without`: all text that holds the literal. No text holds a marker token."""
        return [f"{ANY} {quoted(literal)} {REST}"] * self.markup.is_text(literal)

    def without(self, banned: Iterable[str], text: str = ANY) -> str:
        return self.terminal(" & ".join([text, *(f"~({each})" for each in dict.fromkeys(banned))]))

    def up_to_first(self, text: str, end: str) -> str:
        """The terminal `text`, which ends at the first `end`, and that end."""
        if not self.markup.is_text(end):
            return self.up_to(text, end)
        # Barring `end` from the whole of a long bounded text is too much for the lexer.
        return self.rule(f"{text} {quoted(end)}", "[lazy]")

    def in_any_order(
        self, members: Sequence[Member], separator: str, *, required_in_order: bool = False
    ) -> str:
        """Each member at most once unless it repeats, and every required one.

        With `required_in_order`, no member comes before a required one that is listed before it.

        The rules carry a parameter with a bit for each member that has been written. Required
        members beyond those bits are counted, and so come in order. Optional ones may repeat.
        """
        if len(members) < 2 and not any(member.repeats for member in members):
            return "".join(f"({each.expression}){'' if each.required else '?'}" for each in members)
        required = [member for member in members if member.required]
        optional = [member for member in members if not (member.required or member.repeats)]
        flagged_required = [] if required_in_order else required[:FLAG_BITS]
        flagged = [*flagged_required, *optional][:FLAG_BITS]
        counted = required[len(flagged_required) :]
        free = [each for each in members if each.repeats]
        free += optional[len(flagged) - len(flagged_required) :]

        def may_write(member: Member, bit: int) -> str:
            if not required_in_order:
                return f"bit_clear({bit})"
            earlier = sum(each.required for each in members[: members.index(member)])
            return f"and(bit_clear({bit}), ge({_COUNTER}, {earlier}))"

        one, rest = self.declare(), self.declare()
        options = [
            *(
                f"{self.rule(each.expression)} {rest}::set_bit({bit}) %if {may_write(each, bit)}"
                for bit, each in enumerate(flagged)
            ),
            *(
                f"{self.rule(each.expression)} {rest}::incr({_COUNTER}) %if eq({_COUNTER}, {place})"
                for place, each in enumerate(counted)
            ),
            *(f"{self.rule(each.expression)} {rest}::_" for each in free),
        ]

        def have_written(bits: int) -> str:
            count = f"eq({_COUNTER}, {len(counted)})"
            return f"and(is_ones([0:{bits}]), {count})" if bits else count

        more = f"{separator} {one}::_" + ("" if free else f" %if not({have_written(len(flagged))})")
        self.define(one, " | ".join(options), "::_")
        self.define(rest, f'{more} | "" %if {have_written(len(flagged_required))}', "::_")
        first = self.rule(f"{one}::0")
        return first if required else f"{first}?"

    def _atoms(self, literal: str) -> list[str]:
        markers, parts = self.markup.markers, enumerate(self.markup.split(literal))
        return [f"<[{markers[p].token}]>" if at % 2 else quoted(p) for at, p in parts if p]

    def _lexemes(self, atoms: Sequence[str]) -> str:
        """Marker tokens stand outside lexemes, by their ids."""
        runs = groupby(atoms, key=lambda atom: atom.startswith("<["))
        joined = ((is_marker, " ".join(run)) for is_marker, run in runs)
        return " ".join(run if is_marker else self.terminal(run) for is_marker, run in joined)
