"""The grammar of one tool's arguments, in a format's syntax."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from corral.chat import schemas
from corral.chat.conversation import Tool
from corral.chat.formats import Json, Keywords, Quoted, Tagged
from corral.chat.lark import Lark, either, quoted
from corral.chat.pairs import PLAIN_OBJECT, Pair, Pairs
from corral.chat.schemas import Node, Text
from corral.chat.wire import GAPS
from corral.errors import InvalidRequest

BARE_KEY = re.compile(r"[\w$][\w.$-]*")

_DEEPEST = 32
"""Levels of a model's own syntax. Below them, values are JSON."""
_MOST_ITEMS = 1000
"""That an array in a model's own syntax is counted to."""
_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_FREE_KEY = r"/[\w.-]{1,64}/"
_PYTHON_TEXT = r"""/'([^'\\]|\\[ntr\\'"])*'/"""


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: Tool, parameters: Node) -> None:
        self._lark = lark
        self._tool = tool
        self._parameters = parameters
        self._rules: dict[str, str] = {}
        self._subgrammars: dict[str, str] = {}

    def expression(self) -> str:
        match self._lark.wire.calls.arguments:
            case Json():
                return self._json(self._parameters)
            case Quoted(quote):
                return self._quoted(self._parameters, quote, 0)
            case Tagged() as tags:
                return self._pairs(partial(self._tagged, tags), "")
            case Keywords():
                return self._pairs(self._keyword, '", "')

    def _json(self, node: Node) -> str:
        tool, key = self._tool, repr(node.value)
        if key not in self._subgrammars:
            self._subgrammars[key] = self._lark.subgrammar(
                "json", node.alone(), tool.param, strict=tool.strict
            )
        return self._subgrammars[key]

    def _pairs(self, write: Callable[[Pair], str], separator: str) -> str:
        pairs, tool = Pairs(self._parameters), self._tool
        if tool.strict and pairs.unmet:
            raise InvalidRequest(
                f"{tool.param}: this model's tool calls cannot be held to {min(pairs.unmet)} at "
                "the top of a schema. Move it into a property, or leave strict out.",
                param=tool.param,
            )
        return either(
            self._list([(write(pair), pair.needed) for pair in variant], separator) or '""'
            for variant in pairs.variants
        )

    def _tagged(self, tags: Tagged, pair: Pair) -> str:
        lark, text = self._lark, pair.value.text()
        gaps = {}
        if not (text and (text.nullable or text.untyped)):
            gaps["$is_text"] = '"true"' if text else '"false"'
        before, _, after = tags.open.partition("$key")
        lead = lark.wire.split(GAPS.split(after)[0])[0]
        rest = lark.template(after.removeprefix(lead), gaps)
        if text:
            value = self._text(text, tags.close, text.nulls)
        else:
            value = f"{self._json(pair.value)} {lark.literal(tags.close)}"
        written = f"{lark.template(before)} {_key(pair.key, lead)} {rest} {value}"
        return f"({written})+" if pair.key is None else written

    def _keyword(self, pair: Pair) -> str:
        written = f"{_key(pair.key, '=')} {self._python(pair.value)}"
        return f'{written} (", " {written})*' if pair.key is None else written

    def _python(self, node: Node) -> str:
        """JSON, and Python's own spellings where the schema is simple enough to be sure of them."""
        if (array := _array(node)) and (text := array[0].text()) and not text.untyped:
            return _items(self._python(array[0]), '", "', *array[1:])
        options, schema = [self._json(node)], node.schema
        if text := node.text():
            options += ['"None"'] * (text.nullable or text.untyped)
            options += ['"True"', '"False"'] * text.untyped
            if text.choices:
                options += [quoted(f"'{c}'") for c in text.choices if not set(c) & set("'\\")]
            elif text.pattern:
                options.append(
                    self._lark.terminal(rf""" "'" (/{text.pattern}/ & /[^'\\]*/) "'" """)
                )
            elif (text.shortest, text.longest) == (0, None):
                options.append(_PYTHON_TEXT)
        elif schema.get("type") == "boolean" and schemas.constraints(schema) == {"type"}:
            options += ['"True"', '"False"']
        return either(options)

    def _quoted(self, node: Node, quote: str, depth: int) -> str:
        """The model's own syntax as far as the schema is simple, and JSON from there on."""
        if node.pointer not in self._rules:
            self._rules[node.pointer] = rule = self._lark.declare()
            simple = depth < _DEEPEST and self._simple(node, quote, depth + 1)
            self._lark.define(rule, simple or self._json(node))
        return self._rules[node.pointer]

    def _simple(self, node: Node, quote: str, depth: int) -> str | None:
        schema, keywords = node.schema, schemas.constraints(node.schema)
        if text := node.text():
            value = f"{self._lark.literal(quote)} {self._text(text, quote)}"
            if text.untyped:
                return self._anything(value)
            return either([value, '"null"']) if text.nullable else value
        branches = node.alternatives() or []
        # The lexer cannot follow two branches that begin alike, one of them as JSON.
        if len(branches) == 2 and any(branch.is_null() for branch in branches):
            return either(self._quoted(branch, quote, depth) for branch in branches)
        if array := _array(node):
            return _items(self._quoted(array[0], quote, depth), '","', *array[1:])
        kind = schema.get("type")
        listed, needed = schemas.properties(schema), schemas.required(schema)
        closed = schema.get("additionalProperties") is False and needed <= listed.keys()
        if (
            kind == "object"
            and keywords <= PLAIN_OBJECT
            and closed
            and False not in listed.values()
        ):
            pairs = [(self._member(node, k, quote, depth), k in needed) for k in sorted(listed)]
            members = self._list(pairs, '","')
            return f'"{{" {members} "}}"'
        return None

    def _anything(self, text: str) -> str:
        rule = self._lark.declare()
        key = either(["/[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}/", r'/"[^"\\\x00-\x1f]{0,64}"/'])
        member = f'{key} ":" {rule}'
        scalar, array = self._json(Node(_SCALAR, _SCALAR)), _items(rule, '","', 0, None)
        members = f'"{{" ({member} ("," {member})*)? "}}"'
        return self._lark.define(rule, either([text, scalar, array, members]))

    def _member(self, node: Node, key: str, quote: str, depth: int) -> str:
        written = key if BARE_KEY.fullmatch(key) else quoted(key)
        return f"{quoted(written + ':')} {self._quoted(node.argument(key), quote, depth)}"

    def _text(self, text: Text, close: str, also: Sequence[str] = ()) -> str:
        """Unescaped text, and the `close` that ends it."""
        if text.pattern:
            return self._lark.matching(text.pattern, close, also)
        if not text.choices:
            return self._lark.sized(text.shortest, text.longest, close, also)
        return self._lark.up_to(
            self._lark.terminal(either(map(quoted, [*text.choices, *also]))), close
        )

    def _list(self, pairs: Sequence[tuple[str, bool]], separator: str) -> str:
        """The pairs in order, each left out at will unless it is required."""
        first = later = ""
        for pair, needed in reversed(pairs):
            pair = self._lark.rule(pair)
            first = f"{pair} {later}" if needed else f"{pair} {later} | {first or quoted('')}"
            first = self._lark.rule(first)
            later = self._lark.rule(f"({separator} {pair}){'' if needed else '?'} {later}")
        return first


def _key(key: str | None, after: str) -> str:
    """One lexeme for both, or the lexer would take `after` for more of a longer key."""
    return f"{_FREE_KEY} {quoted(after)}" if key is None else quoted(key + after)


def _array(node: Node) -> tuple[Node, int, int | None] | None:
    array = node.array()
    return array if array and max(array[1], array[2] or 0) <= _MOST_ITEMS else None


def _items(item: str, separator: str, least: int, most: int | None) -> str:
    counts = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
    more = "" if most == 1 else f"({separator} {item}){counts}"
    return f'"[" ({item} {more}){"" if least else "?"} "]"'
