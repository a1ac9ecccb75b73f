"""The grammar of a value that has a JSON schema.

llguidance's own grammar for a schema takes properties in the schema's order alone, so a model that
writes a later one first can never write the optional ones before it. Objects, and the arrays and
unions that hold them, therefore get rules of their own here. llguidance enforces the rest.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from corral.chat.grammar.lark import FLAG_BITS, REST, LarkBuilder, Member, either, quoted
from corral.chat.tools.notation import BARE_CHARACTER, BARE_KEY
from corral.chat.tools.properties import Properties, Property
from corral.chat.tools.schemas.node import ANYTHING, SchemaNode, constraints
from corral.chat.tools.schemas.text import TextSchema

JSON_SPACE = r" |\n[ \t]{0,64}"
"""Unbounded, white space could go on for ever. With none, a model that indents invents odd keys."""
SPACE = f"/{JSON_SPACE}/?"
COMMA = f'"," {SPACE}'

_OPEN_OBJECT, _CLOSE_OBJECT = f'"{{" {SPACE}', f'{SPACE} "}}"'
_MOST_DEPTH = 32
"""A value that is nested deeper than this is left to llguidance."""
_MOST_ITEMS = 1000
"""An array that has larger bounds is left to llguidance."""
_HEX = "[0-9a-fA-F]"
_CODE_POINT = (
    rf"([0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_PYTHON_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}


@dataclass(frozen=True)
class ValueSpelling:
    """What a model may write beside JSON."""

    exact: bool = False
    """Whether the text goes to the client as it is. It must then be JSON in the schema's order,
    except that an optional property may come late."""
    python: bool = False
    """Whether single quotes, `True`, `False` and `None` are allowed."""
    quote: str | None = None
    """The mark around unescaped text. Keys may then be bare."""


class ValueGrammar:
    def __init__(
        self, lark: LarkBuilder, spelling: ValueSpelling, param: str, *, strict: bool
    ) -> None:
        self._lark = lark
        self._spelling = spelling
        self._param = param
        self._strict = strict
        self._rules: dict[int, str] = {}
        self._begun: dict[int, SchemaNode] = {}
        """Schemas by `id`. Each is kept alive, so that no other object can be given its `id`."""

    def value(self, node: SchemaNode, depth: int = 0) -> str:
        if depth > _MOST_DEPTH or (self._spelling.exact and not node.has_optional_property()):
            return self.json(node)
        key, lark = id(node.value), self._lark
        if key in self._begun and key not in self._rules:  # The schema refers to itself.
            self._rules[key] = lark.declare()
        if key not in self._begun:
            self._begun[key] = node
            expression = either(list(self._spellings(node, depth + 1)) or [self.json(node)])
            name = self._rules.get(key)
            self._rules[key] = lark.define(name, expression) if name else lark.rule(expression)
        return self._rules[key]

    def property_value(self, prop: Property, omissible: frozenset[str], depth: int = 0) -> str:
        """The property's value, or null if its key is among those that null leaves out."""
        value = self.value(prop.value, depth)
        return self._lark.rule(either([value, self._null()])) if prop.key in omissible else value

    def json(self, node: SchemaNode) -> str:
        return self._lark.subgrammar("json", node.standalone(), self._param, strict=self._strict)

    def members(self, props: Properties, written: dict[Property, str], separator: str) -> str:
        """Any one variant of the properties, given how each is written."""
        options, exact = [], self._spelling.exact
        for variant in props.variants:
            members = [Member(written[p], p.required, repeats=p.key is None) for p in variant]
            options.append(self._lark.in_any_order(members, separator, required_in_order=exact))
        return either(options)

    def arguments(self, node: SchemaNode, props: Properties) -> str:
        """An object in which null may stand for an optional property that is left out."""
        if not self._can_enforce(props):
            return self.json(node)
        return self._object(props, 1, props.omissible)

    def _null(self) -> str:
        return either(['"null"', *_PYTHON_CONSTANTS["null"] * self._spelling.python])

    def raw_text(
        self, text: TextSchema, end: str, also: Sequence[str] = (), padding: str = ""
    ) -> str:
        """A terminal for unescaped text that `end` will follow, or for one of `also`.

        `padding` may stand before the end, and does not count towards the text's length.
        """
        lark, length = self._lark, f"/(?s:.{_counts(text.shortest, text.longest)})/"
        if text.choices:
            body = either(map(quoted, text.choices))
        elif text.patterns:
            sizes = [length] if text.shortest or text.longest else []
            matching = " & ".join([*(f"/{each}/" for each in text.patterns), *sizes])
            body = lark.without(lark.containing(end), matching)
        else:
            ends = either(map(quoted, (end, padding + end)))
            too_soon = f"/(?s:.{{0,{text.shortest - 1}}})/ {ends} {REST}"
            banned = [too_soon] if text.shortest and lark.markup.is_text(end) else []
            body = lark.without(banned, length)
        return lark.terminal(either([body, *map(quoted, also)]))

    def _spellings(self, node: SchemaNode, depth: int) -> Iterator[str]:
        """The ways to write a value. A schema that only llguidance can enforce has none."""
        schema, exact = node.schema, self._spelling.exact
        if node.value is not False and not constraints(schema):
            yield self.value(node.derived(ANYTHING))
        elif not exact and (text := TextSchema.of(node)):
            yield from self._strings(node, text)
        elif branches := node.branches(overlapping=not self._strict):
            yield from (self.value(branch, depth) for branch in branches)
        elif (array := node.array()) and max(array[1], array[2] or 0) <= _MOST_ITEMS:
            yield _items(self.value(array[0], depth), *array[1:])
        elif node.is_object():
            if self._can_enforce(props := Properties(node)):
                yield self._object(props, depth)
        elif constraints(schema) == {"type"} and self._spelling.python:
            yield from [self.json(node), *_PYTHON_CONSTANTS.get(str(schema["type"]), [])]

    def _can_enforce(self, props: Properties) -> bool:
        unlisted = any(prop.key is None for variant in props.variants for prop in variant)
        may_repeat = unlisted or len(props.keys) > FLAG_BITS
        return not (props.unmet or (self._spelling.exact and may_repeat))

    def _object(
        self, props: Properties, depth: int, omissible: frozenset[str] = frozenset()
    ) -> str:
        written = {}
        for prop in (prop for variant in props.variants for prop in variant):
            value = self.property_value(prop, omissible, depth)
            written[prop] = f"{self._key(prop.key, props.keys)} {self._lark.rule(SPACE)} {value}"
        members = self.members(props, written, self._lark.terminal(COMMA))
        return f"{self._lark.terminal(_OPEN_OBJECT)} {members} {self._lark.terminal(_CLOSE_OBJECT)}"

    def _key(self, key: str | None, listed: Sequence[str]) -> str:
        """A key and its colon. None stands for any key that is not listed."""
        lark, python, quote = self._lark, self._spelling.python, self._spelling.quote
        if key is not None:
            spelt = [*self._literals(key), *[quoted(key)] * bool(quote and BARE_KEY.fullmatch(key))]
            raw = [quoted(key)] * bool(quote and quote not in key)
        else:
            taken = either(map(quoted, listed)) if listed else None
            name = lark.without(filter(None, [taken]), r"""/[^"'\\<\x00-\x1f]{0,256}/""")
            bare = lark.without(filter(None, [taken]), f"/{BARE_CHARACTER}{{1,256}}/")
            spelt = [rf'"\"" {name} "\""', *[f""" "'" {name} "'" """] * python]
            spelt += [bare] * bool(quote)
            spelt += [] if listed else [_string('"')]
            raw = [name] * bool(quote)
        options = [lark.terminal(f'{either(spelt)} ":"')]
        options += [lark.phrase(f"{quote}$key{quote}:", {"$key": each}) for each in raw]
        return either(options) if raw else options[0]

    def _literals(self, text: str) -> list[str]:
        """The quoted spellings of one text."""
        spellings = [json.dumps(text, ensure_ascii=False), json.dumps(text)]
        if self._spelling.python and text.isprintable() and not set(text) & set("'\\"):
            spellings.append(f"'{text}'")
        return list(map(quoted, spellings))

    def _strings(self, node: SchemaNode, text: TextSchema) -> Iterator[str]:
        lark, spelling = self._lark, self._spelling
        if text.nullable:
            yield self._null()
        if quote := spelling.quote:
            yield f"{lark.phrase(quote)} {lark.up_to_first(self.raw_text(text, quote), quote)}"
        if text.choices:
            yield lark.terminal(either(s for each in text.choices for s in self._literals(each)))
        elif text.is_free:
            yield from (lark.terminal(_string(mark)) for mark in ['"', *["'"] * spelling.python])
        else:
            yield self.json(node)
            if spelling.python:
                plain = lark.terminal(rf"{self.raw_text(text, chr(39))} & /[^'\\]*/")
                yield lark.terminal(f""" "'" {plain} "'" """)


def _string(mark: str) -> str:
    """Models also write raw line breaks and unknown escapes, which the reader turns into JSON."""
    plain = rf"[^{mark}\\\x00-\x08\x0B\x0C\x0E-\x1F]"
    return rf"/{mark}({plain}|\\[^u\x00-\x1F]|\\u({_CODE_POINT}))*{mark}/"


def _counts(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"


def _items(item: str, least: int, most: int | None) -> str:
    counts = _counts(max(least - 1, 0), most and most - 1)
    more = "" if most == 1 else f"({COMMA} {item}){counts}"
    return f'"[" {SPACE} ({item} {more} {SPACE}){"" if least else "?"} "]"'
