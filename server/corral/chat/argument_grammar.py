"""The grammar of one tool's arguments, in a format's syntax."""

import re
from collections.abc import Sequence

from corral.chat import schemas
from corral.chat.argument_reader import NULLS
from corral.chat.conversation import Tool
from corral.chat.formats import Json, Keywords, Quoted, Tagged
from corral.chat.lark import Lark, either, quoted
from corral.chat.schemas import Node, Text
from corral.errors import InvalidRequest

BARE_KEY = re.compile(r"[\w$][\w.$-]*")

_PAIRS = {"type", "properties", "required", "additionalProperties"}
"""The keywords of an object that a list of pairs can honour."""
_FREE_KEY = r"/[\w.-]{1,64}/"
_PYTHON_TEXT = r"""/'([^'\\]|\\[ntr\\'"])*'/"""


class ArgumentGrammar:
    def __init__(self, lark: Lark, tool: Tool, parameters: Node) -> None:
        self._lark = lark
        self._tool = tool
        self._parameters = parameters
        self._rules: dict[str, str] = {}

    def expression(self) -> str:
        match self._lark.wire.calls.arguments:
            case Json():
                return self._json(self._parameters)
            case Quoted(quote):
                return self._quoted(self._parameters, quote)
            case Tagged() as tags:
                return self._list([(self._tagged(tags, k), n) for k, n in self._keys()], "")
            case Keywords():
                return self._list([(self._keyword(k), n) for k, n in self._keys()], '", "')

    def _json(self, node: Node) -> str:
        tool = self._tool
        return self._lark.subgrammar("json", node.alone(), tool.param, strict=tool.strict)

    def _keys(self) -> list[tuple[str | None, bool]]:
        """Each key, and whether it is required. None stands for any number of unlisted ones."""
        schema, tool = self._parameters.schema, self._tool
        if tool.strict and (beyond := schemas.constraints(schema) - _PAIRS):
            raise InvalidRequest(
                f"{tool.param}: this model's tool calls cannot be held to {min(beyond)} at the top "
                "of a schema. Move it into a property, or leave strict out.",
                param=tool.param,
            )
        listed, needed = schemas.properties(schema), schemas.required(schema)
        keys = [key for key in listed if listed[key] is not False] + sorted(needed - listed.keys())
        if not keys and schema.get("additionalProperties") is not False:
            return [(None, False)]
        return [(key, key in needed) for key in keys]

    def _tagged(self, tags: Tagged, key: str | None) -> str:
        node = self._parameters.argument(key or "")
        text = node.text()
        gaps = {"$key": quoted(key) if key else _FREE_KEY}
        if not (text and text.nullable):
            gaps["$is_text"] = '"true"' if text else '"false"'
        if text:
            value = self._text(text, tags.close, NULLS if text.nullable else ())
        else:
            value = f"{self._json(node)} {self._lark.literal(tags.close)}"
        pair = f"{self._lark.template(tags.open, gaps)} {value}"
        return pair if key else f"({pair})+"

    def _keyword(self, key: str | None) -> str:
        node = self._parameters.argument(key or "")
        pair = f'{quoted(key) if key else _FREE_KEY} "=" {self._python(node)}'
        return pair if key else f'{pair} (", " {pair})*'

    def _python(self, node: Node) -> str:
        """JSON, and Python's own spellings where the schema is simple enough to be sure of them."""
        if (item := node.item()) and item.text():
            return self._array(self._python(item), '", "')
        options, schema = [self._json(node)], node.schema
        if text := node.text():
            options += ['"None"'] * text.nullable
            if text.choices:
                options += [quoted(f"'{c}'") for c in text.choices if not set(c) & set("'\\")]
            elif (text.shortest, text.longest) == (0, None):
                options.append(_PYTHON_TEXT)
        elif schema.get("type") == "boolean" and schemas.constraints(schema) == {"type"}:
            options += ['"True"', '"False"']
        return either(options)

    def _quoted(self, node: Node, quote: str) -> str:
        """The model's own syntax as far as the schema is simple, and JSON from there on."""
        if node.pointer not in self._rules:
            self._rules[node.pointer] = rule = self._lark.declare()
            self._lark.define(rule, self._simple(node, quote) or self._json(node))
        return self._rules[node.pointer]

    def _simple(self, node: Node, quote: str) -> str | None:
        schema, keywords = node.schema, schemas.constraints(node.schema)
        if text := node.text():
            value = f"{self._lark.literal(quote)} {self._text(text, quote)}"
            return either([value, '"null"']) if text.nullable else value
        branches = node.alternatives() or []
        # The lexer cannot follow two branches that begin alike, one of them as JSON.
        if len(branches) == 2 and any(b.schema.get("type") == "null" for b in branches):
            return either(self._quoted(branch, quote) for branch in branches)
        if item := node.item():
            return self._array(self._quoted(item, quote), '","')
        kind = schema.get("type")
        listed, needed = schemas.properties(schema), schemas.required(schema)
        closed = schema.get("additionalProperties") is False and needed <= listed.keys()
        if kind == "object" and keywords <= _PAIRS and closed and False not in listed.values():
            pairs = [(self._member(node, key, quote), key in needed) for key in sorted(listed)]
            members = self._list(pairs, '","')
            return f'"{{" {members} "}}"'
        return None

    def _member(self, node: Node, key: str, quote: str) -> str:
        written = key if BARE_KEY.fullmatch(key) else quoted(key)
        return f"{quoted(written + ':')} {self._quoted(node.argument(key), quote)}"

    def _text(self, text: Text, close: str, also: Sequence[str] = ()) -> str:
        """Unescaped text, and the `close` that ends it."""
        if not text.choices:
            return self._lark.sized(text.shortest, text.longest, close, also)
        return self._lark.up_to(
            self._lark.terminal(either(map(quoted, [*text.choices, *also]))), close
        )

    def _array(self, item: str, separator: str) -> str:
        return f'"[" ({item} ({separator} {item})*)? "]"'

    def _list(self, pairs: Sequence[tuple[str, bool]], separator: str) -> str:
        """The pairs in order, each left out at will unless it is required."""
        first = later = ""
        for pair, needed in reversed(pairs):
            pair = self._lark.rule(pair)
            first = f"{pair} {later}" if needed else f"{pair} {later} | {first or quoted('')}"
            first = self._lark.rule(first)
            later = self._lark.rule(f"({separator} {pair}){'' if needed else '?'} {later}")
        return first
